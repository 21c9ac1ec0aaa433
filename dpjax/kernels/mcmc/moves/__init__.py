"""Metropolis–Hastings moves that samplers combine with their Gibbs updates, one per module.

A move is a pure function that leaves the posterior invariant. It takes its randomness as an
argument, and reports whether it needed more components than the capacity. A sampler adds that flag
to ``SamplerInfo.overflow``. ``Slice`` and ``Collapsed`` run the moves that
``PartitionSampler._list_moves`` lists, which have the signature ``pairs.Move``.
"""
