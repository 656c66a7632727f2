"""One writer for each format. A case's ``build`` in the manifest is the writer's keywords."""

import numpy as np

# Slowest axis first. Sizes and spacings all differ, so that no swap of axes goes unnoticed.
VOXELS = np.arange(4 * 5 * 6, dtype="<i2").reshape(4, 5, 6)
SPACING = np.array([3.0, 2.0, 1.0])
