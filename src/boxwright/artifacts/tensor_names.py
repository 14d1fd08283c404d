"""Tensor names that connect a model's graphs to each other and to the host."""

IMAGE = "image"  # uint8 (1, height, width, 3), RGB
REGIONS = "regions"  # float32 (R, 4): selective search's proposals, in pixels of the view
CROPS = "crops"  # uint8 (R, side, side, 3): those regions, warped
PROPOSALS = "proposals"  # float32 (R, 4), from a model that makes its own
CANDIDATE_BOXES = "candidate_boxes"  # float32 (N, 4), or (N, C, 4) for a box per class; pixels of the view
CANDIDATE_SCORES = "candidate_scores"  # float32 (N, C), 0 to 1
SCORE_MAP = "score_map"  # float32 (rows, columns, C), 0 to 1, from a model that scores cells or windows
GRID = "grid"  # float32 (S, S, 5 B + C): [p, x, y, h, w] for each of a cell's boxes, then its classes
BOXES = "boxes"  # float32 (K, 4), after NMS
LABELS = "labels"  # int64 (K,), after NMS
MASKS = "masks"  # float32 (K, m, m) probabilities, each spanning its box
