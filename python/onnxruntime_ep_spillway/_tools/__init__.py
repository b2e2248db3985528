"""The commands that plan, profile and measure offload."""
