"""What the flags of a training program say about its memory."""
