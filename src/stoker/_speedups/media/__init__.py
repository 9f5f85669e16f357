"""What the cached readers of video and sound have in common."""
