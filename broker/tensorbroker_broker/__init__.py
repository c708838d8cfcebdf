"""The control plane: availability, leases, supervision and published objects. Not a public interface."""
