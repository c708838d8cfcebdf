"""What a client's messages mean, and the order that its work keeps."""
