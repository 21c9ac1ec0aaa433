"""Text formatting, atomic file writes and argument validation."""

import time

# This package is imported before the kernels. Source that is newer may not be what is running.
IMPORT_TIME = time.time()
