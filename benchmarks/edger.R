# edgeR's quasi-likelihood test and limma-voom, as an expert would run them: Rscript edger.R FOLDER METHOD ...
# Each subfolder has one study, as edger.py writes it. It gets a table for each method.
suppressPackageStartupMessages(library(edgeR))

by_edger <- function(y, design, block) {
  fit <- glmQLFit(estimateDisp(y, design, tagwise = FALSE), design, robust = TRUE)
  glmQLFTest(fit)$table$PValue
}

by_voom <- function(y, design, block) {
  values <- voom(y, design)
  some <- round(seq(1, nrow(values), length.out = 200))
  correlation <- if (!is.null(block)) duplicateCorrelation(values[some, ], design, block = block)$consensus
  eBayes(lmFit(values, design, block = block, correlation = correlation), robust = TRUE)$p.value[, ncol(design)]
}

arguments <- commandArgs(trailingOnly = TRUE)
for (study in list.dirs(arguments[1], recursive = FALSE)) {
  samples <- read.csv(file.path(study, "samples.csv"), colClasses = "character")
  formula <- as.formula(readLines(file.path(study, "formula.txt")))
  design <- model.matrix(formula, samples)
  totals <- as.matrix(read.csv(file.path(study, "totals.csv")))
  y <- DGEList(totals)
  # Where only some donors are paired, voom takes them as a random effect.
  block <- if (anyDuplicated(samples$donor) && !"donor" %in% all.vars(formula)) samples$donor
  is_numeric <- "as.numeric(arm)" %in% labels(terms(formula))
  group <- if (is_numeric) as.numeric(samples$arm) > median(as.numeric(samples$arm)) else samples$arm
  usual <- filterByExpr(y, group = group, min.count = 3, min.total.count = 15)
  for (method in arguments[-1]) {
    # The usual filter drops some planted genes. Without it edgeR finds more, but its error rate can fail.
    kept <- if (method == "edgeR, all genes") rowSums(totals) > 0 else usual
    test <- if (method == "voom") by_voom else by_edger
    cost <- system.time(p <- test(calcNormFactors(y[kept, , keep.lib.sizes = FALSE]), design, block), gcFirst = FALSE)
    adjusted <- replace(rep(1, nrow(y)), kept, p.adjust(p, "BH"))
    write.csv(data.frame(adjusted, seconds = cost[["user.self"]]), file.path(study, paste0(method, ".csv")))
  }
}
