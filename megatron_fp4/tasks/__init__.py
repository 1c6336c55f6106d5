"""Tasks: data, an episode and a reward, which together turn a row into a graded response."""
