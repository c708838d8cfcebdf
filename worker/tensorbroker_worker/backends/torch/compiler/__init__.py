"""From a subgraph to steps. Nothing here imports PyTorch, so a helper process that plans stays light."""
