# Run by `bnpmix_chain` in external.py.
arguments <- commandArgs(trailingOnly = TRUE)
source(arguments[1])
load_peer("BNPmix")

x <- input("x")
prior <- list(strength = input("alpha"), discount = 0, m0 = input("mean"), k0 = input("kappa"))
d <- length(prior$m0)
if (d == 1) {
  # A plain vector selects the faster univariate code, whose variance is InverseGamma(a0, b0).
  prior$a0 <- input("df") / 2
  prior$b0 <- input("scale_matrix") / 2
} else {
  x <- matrix(x, ncol = d, byrow = TRUE)
  prior$n0 <- input("df")
  prior$Sigma0 <- matrix(input("scale_matrix"), d, d)
}
mcmc <- list(
  niter = input("warmup") + input("draws"), nburn = input("warmup"),
  method = arguments[2], model = "LS", hyper = FALSE, print_message = FALSE
)

set.seed(input("seed"))
# "CLUST" skips the density on a grid altogether.
output("seconds", elapsed(fit <- PYdensity(x, mcmc, prior, list(out_type = "CLUST"))))
# Labels start at 0 in the univariate code and at 1 in the multivariate.
output("partitions", fit$clust - min(fit$clust))
