# The R side of `_run` in external.py.

load_peer <- function(package) {
  if (!nzchar(system.file(package = package))) {
    message(package, " is not installed")
    quit(status = 77)
  }
  suppressPackageStartupMessages(library(package, character.only = TRUE))
}

input <- function(name) {
  path <- file.path("in", name)
  readBin(path, "double", file.size(path) / 8)
}

output <- function(name, value) {
  writeBin(as.double(t(value)), file.path("out", name))
}

elapsed <- function(expression) {
  system.time(expression)[["elapsed"]]
}
