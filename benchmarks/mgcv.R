# Rscript mgcv.R TABLE K: a thin-plate spline of K terms by REML, and 1,000 draws of its counts.
suppressMessages(library(mgcv))
arguments <- commandArgs(TRUE)
bins <- read.csv(arguments[1])
axes <- paste(setdiff(names(bins), "count"), collapse = ", ")
smooth <- as.formula(sprintf("count ~ s(%s, k = %s)", axes, arguments[2]))
fit <- bam(smooth, poisson, bins, method = "REML")
expected <- exp(predict(fit, type = "lpmatrix") %*% t(rmvn(1000, coef(fit), vcov(fit))))
