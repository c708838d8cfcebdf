"""The contract between client, broker and worker. Not a public interface."""
