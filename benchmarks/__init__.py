"""The benchmarks behind `make bench`. `benchmarks.cases` explains how to add one."""
