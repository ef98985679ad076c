"""A site's own part of each sum that is about a finished model, or fits one."""

import numpy as np

from fedapp.arrays import Array
from fedapp.errors import RefusalError
from fedapp.federation import protocol, sums
from fedapp.federation.site.work import Work
from fedapp.learning.adaptation import scatter_sums
from fedapp.learning.importance import shuffle_sums
from fedapp.learning.linear import Terms
from fedapp.learning.mixing import mixing_sums
from fedapp.learning.tasks.base import Sums
from fedapp.privacy import rounding
from fedapp.randomness import generator


def own_sums(work: Work, weights: Array, request: protocol.Summed, secret: bytes) -> Sums:
    blend = work.opened.blend
    task = work.task
    test = work.scorable(work.test)
    is_about_training = isinstance(request, protocol.Derive | protocol.Expect | protocol.Scatter)
    if is_about_training and work.plan.greeting.privacy.dp_epsilon:
        raise RefusalError("Under differential privacy, it sends no exact sum of training rows.")
    match request:
        case protocol.Derive():
            return Terms(blend.learners[0]).sums(weights, work.training)
        case protocol.Count(rivals, groups):
            outputs = work.test_outputs(weights, rivals, test)
            return sums.label_sums(task, outputs, test.targets, groups)
        case protocol.ProfileEach(by):
            rows, subgroups = work.subgroups(by)
            count = len(by.names) + 1 if by else 1
            return sums.subgroup_profiles(task, work.outputs(weights, rows), subgroups, count)
        case protocol.CountEach(by, counted_with, groups):
            rows, subgroups = work.subgroups(by)
            joined = np.array(counted_with)[subgroups]
            return sums.subgroup_sums(
                task, work.outputs(weights, rows), rows.targets, joined, groups, work.min_count
            )
        case protocol.Mix():
            rows = work.scorable(work.validation)
            each = blend.each_output(weights, rows.inputs)
            exact = mixing_sums(task, each, rows.targets, blend.shares(weights))
        case protocol.Expect():
            exact = task.rule_sums(work.seen(weights)[0])
        case protocol.Scatter():
            exact = scatter_sums(task, *work.seen(weights))
        case protocol.Shuffle(share):
            # Someone who knew the order would get one equation in the labels for each column.
            rng = generator(work.plan.greeting.holdout.seed, "shuffle", secret.hex())
            exact = shuffle_sums(blend, weights, test, share, rng)
    return rounding.all_for_a_sum(exact, work.min_count)
