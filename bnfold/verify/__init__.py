"""The equivalence check. docs/check.md explains the method.

    partition/       matches the two graphs, and lists the sites at which they must agree
    inputs/          loads or generates the samples
    site/            checks one site; `comparison.check_site` alone can pass one
    scheduler.py     checks the sites of a plan in order, and refinement.py proposes others for one that fails
    end_to_end.py    runs the whole models, and output_check.py compares their outputs
    checker.py       repeats both over samples and providers, and accumulator.py derives the verdict

Terms:

    cut point  a pair of tensors, one of each model, that is known to correspond
    site       a pair that has yet to be shown to correspond
    region     the nodes of both models that compute a site from cut points
    probe      one set of values for a region's inputs
"""
