"""What runs inside the user's program once it has imported torch. It needs nothing but torch and Python itself."""
