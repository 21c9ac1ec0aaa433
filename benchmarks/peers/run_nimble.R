# Run by `nimble_chain` in external.py.
source(commandArgs(trailingOnly = TRUE)[1])
load_peer("nimble")

x <- input("x")
n <- length(x)
slots <- min(n, 30)
constants <- list(
  n = n, slots = slots, alpha = input("alpha"), m0 = input("mean"), kappa = input("kappa"),
  a0 = input("df") / 2, b0 = input("scale_matrix") / 2
)
code <- nimbleCode({
  z[1:n] ~ dCRP(alpha, size = n)
  for (k in 1:slots) {
    s2[k] ~ dinvgamma(shape = a0, scale = b0)
    mu[k] ~ dnorm(m0, var = s2[k] / kappa)
  }
  for (i in 1:n) {
    x[i] ~ dnorm(mu[z[i]], var = s2[z[i]])
  }
})
inits <- list(z = rep(1, n), mu = rep(constants$m0, slots), s2 = rep(constants$b0, slots))

output("compile_seconds", elapsed({
  model <- nimbleModel(code, constants, data = list(x = x), inits = inits)
  mcmc <- buildMCMC(configureMCMC(model, monitors = "z", print = FALSE))
  compiled <- compileNimble(model, mcmc)$mcmc
}))

warmup <- input("warmup")
iterations <- warmup + input("draws")
set.seed(input("seed"))
output("seconds", elapsed(compiled$run(iterations, nburnin = warmup, progressBar = FALSE)))

num_clusters <- apply(as.matrix(compiled$mvSamples), 1, function(z) length(unique(z)))
if (slots < n && max(num_clusters) == slots) {
  stop("the chain filled all ", slots, " slots, so it sampled a truncated model")
}
output("num_clusters", num_clusters)
