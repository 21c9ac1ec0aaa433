"""Pure ``init`` and ``step`` functions for one chain. The caller applies ``jit`` and ``vmap``."""

from dpjax.kernels.mcmc.blocked import Blocked
from dpjax.kernels.mcmc.collapsed import Collapsed
from dpjax.kernels.mcmc.nuts import NUTS
from dpjax.kernels.mcmc.ordered import KGW, Walker
from dpjax.kernels.mcmc.partition import Slice
from dpjax.kernels.vi.cavi import VI

__all__ = ["KGW", "NUTS", "VI", "Blocked", "Collapsed", "Slice", "Walker"]
