"""A trace played through the allocator, under one card's cap."""
