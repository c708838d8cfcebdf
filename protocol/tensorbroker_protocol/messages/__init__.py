"""What clients, workers, the broker and the store say to one another."""
