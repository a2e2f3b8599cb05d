"""The general nodes, which compute a region from regions of their inputs."""
