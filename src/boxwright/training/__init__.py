"""Training: a family's recipe plans the stages, which share one gradient loop and fill a run directory."""
