"""The capacity limit of the component arrays, and the logit of an inactive component."""

MAX_CAPACITY = 4096
MAX_CAPACITY_MESSAGE = (
    f"The fit needs more than {MAX_CAPACITY:,} components at once, which is the limit. "
    "Lower alpha, or give the family a prior that favors wider components."
)
# It is finite, so that its product with an inactive component's zero count is zero.
INACTIVE_LOGIT = -1e30
