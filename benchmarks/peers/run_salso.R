# Run by `salso_estimate` in external.py.
arguments <- commandArgs(trailingOnly = TRUE)
source(arguments[1])
load_peer("salso")

draws <- matrix(as.integer(input("draws")), ncol = input("columns"), byrow = TRUE)
loss <- switch(arguments[2], vi = VI(), binder = binder(), stop("unknown loss: ", arguments[2]))

# The search is random; a fixed seed keeps reruns comparable.
set.seed(0)
output("seconds", elapsed(labels <- salso(draws, loss = loss)))
output("labels", as.vector(labels) - 1)
