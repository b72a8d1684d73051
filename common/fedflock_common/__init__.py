"""What both the server and a device need. Internal."""
