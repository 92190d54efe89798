"""Will a run fit? A `Planner` works from an `Outline`, for a `report` or for `auto`."""
