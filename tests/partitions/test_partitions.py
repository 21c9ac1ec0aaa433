"""Partition summaries against their definitions and against exhaustive search."""

from collections import Counter
from functools import cache
from itertools import combinations

import numpy as np
import pytest

from dpjax.errors import InputError
from dpjax.partitions import distances
from dpjax.partitions.dense_search import can_search_densely, find_dense_point_estimate
from dpjax.partitions.labeling import remove_unsupported_clusters
from dpjax.partitions.point_estimate import find_point_estimate

parametrize_loss = pytest.mark.parametrize("loss", ["vi", "binder"])


def compute_entropy(*labelings):
    frequencies = np.array(list(Counter(zip(*labelings, strict=True)).values())) / len(labelings[0])
    return -frequencies @ np.log(frequencies)


def compute_reference_distance(a, b, loss):
    if loss == "vi":
        return 2 * compute_entropy(a, b) - compute_entropy(a) - compute_entropy(b)
    return np.mean([(a[i] == a[j]) != (b[i] == b[j]) for i, j in combinations(range(len(a)), 2)])


@cache
def enumerate_partitions(row_count):
    partitions = [[0]]
    for _ in range(row_count - 1):
        partitions = [[*labels, k] for labels in partitions for k in range(max(labels) + 2)]
    return np.array(partitions)


def create_noisy_draws(rng, centers, draw_count, reassignment_rate, capacity=12, dtype=np.uint8):
    """Copies of ``centers`` with a fraction of the rows reassigned and the components permuted."""
    centers = np.atleast_2d(centers)
    draws = centers[rng.integers(len(centers), size=draw_count)]
    random_labels = rng.integers(centers.max() + 2, size=draws.shape)
    draws = np.where(rng.random(draws.shape) < reassignment_rate, random_labels, draws)
    return np.array([rng.permutation(capacity)[draw] for draw in draws], dtype)


def compute_expected_loss(labels, draws, loss):
    return distances.compute_distances(labels, draws, loss).mean()


@parametrize_loss
@pytest.mark.parametrize(("capacity", "dtype"), [(6, np.uint8), (256, np.uint8), (1000, np.uint16)])
def test_distances_follow_their_definitions(loss, capacity, dtype):
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=30)
    draws = create_noisy_draws(rng, labels, 20, 0.4, capacity, dtype)
    expected = [compute_reference_distance(labels, draw, loss) for draw in draws]
    np.testing.assert_allclose(distances.compute_distances(labels, draws, loss), expected)
    paired = [
        compute_reference_distance(a, b, loss) for a, b in zip(draws[::-1], draws, strict=True)
    ]
    np.testing.assert_allclose(distances.compute_distances(draws[::-1], draws, loss), paired)


@parametrize_loss
def test_relabeling_is_at_distance_zero(loss):
    rng = np.random.default_rng(1)
    labels = rng.integers(7, size=500)
    assert not distances.compute_distances(
        labels, create_noisy_draws(rng, labels, 5, 0), loss
    ).any()


def test_match_and_certainty_follow_their_definitions():
    rng = np.random.default_rng(2)
    labels = rng.integers(5, size=6000)
    draws = create_noisy_draws(rng, labels, 100, 0.5)  # more than one batch
    expected = np.full((len(draws), draws.max() + 1), -1)
    for index, draw in enumerate(draws):
        for component in np.unique(draw):
            expected[index, component] = np.bincount(labels[draw == component]).argmax()
    matched = distances.match_components(labels, draws)
    assert matched.dtype == np.int32
    np.testing.assert_array_equal(matched, expected)
    is_matched = np.take_along_axis(expected, draws, axis=1) == labels
    np.testing.assert_allclose(distances.compute_certainty(labels, draws), is_matched.mean(axis=0))


@pytest.mark.parametrize(("draw_count", "row_count"), [(700, 9), (40, 600)])
def test_coclustering_is_the_fraction_of_draws_with_equal_labels(draw_count, row_count):
    draws = np.random.default_rng(3).integers(3, size=(draw_count, row_count), dtype=np.uint8)
    expected = np.mean([np.equal.outer(draw, draw) for draw in draws], axis=0)
    np.testing.assert_allclose(distances.compute_coclustering(draws), expected)


def test_credible_ball_bounds():
    labels = np.array([0, 0, 0, 0, 1, 1, 1, 2])
    near_merge = [0, 0, 0, 0, 1, 1, 1, 1]  # 3 pairs differ
    far_merge = [5, 5, 5, 5, 1, 1, 1, 5]  # 4 pairs
    split = [7, 3, 3, 3, 1, 1, 1, 2]  # 3 pairs
    shuffle = [4, 4, 4, 1, 1, 1, 1, 2]  # 6 pairs
    outside = [0] * 8  # 19 pairs
    draws = np.array([labels] * 5 + [near_merge, far_merge, split, shuffle, outside])
    ball = distances.compute_credible_ball(labels, draws, 0.9, "binder")
    assert (ball.level, ball.radius) == (0.9, pytest.approx(6 / 28))
    assert ball.coarsest.tolist() == [0, 0, 0, 0, 1, 1, 1, 0]
    assert ball.finest.tolist() == [2, 0, 0, 0, 1, 1, 1, 3]
    assert ball.farthest.tolist() == [1, 1, 1, 0, 0, 0, 0, 2]
    assert distances.compute_credible_ball(labels, draws, 0.5).radius == 0
    assert distances.compute_credible_ball(labels, draws, 0.91).coarsest.tolist() == outside


def test_invalid_options_raise_input_error():
    draws = np.zeros((2, 3), np.uint8)
    with pytest.raises(InputError, match="'vi' or 'binder'"):
        find_point_estimate(draws, "rand")
    with pytest.raises(InputError, match="level"):
        distances.compute_credible_ball(draws[0], draws, 95)


@parametrize_loss
@pytest.mark.parametrize("seed", range(12))
def test_estimate_is_the_best_of_all_partitions(loss, seed):
    rng = np.random.default_rng(seed)
    centers = rng.integers(rng.integers(2, 6), size=(rng.integers(1, 4), 8))
    draws = create_noisy_draws(rng, centers, rng.integers(3, 30), rng.uniform(0, 0.6))
    best = np.mean(
        [distances.compute_distances(d, enumerate_partitions(8), loss) for d in draws], axis=0
    ).min()
    assert compute_expected_loss(find_point_estimate(draws, loss), draws, loss) == pytest.approx(
        best, abs=1e-12
    )


@parametrize_loss
def test_repeated_rows_and_draws_are_weighted_by_frequency(loss):
    rng = np.random.default_rng(4)
    draws = create_noisy_draws(rng, rng.integers(3, size=(3, 6)), 6, 0.3)
    draws = np.repeat(draws, [1, 7, 2, 1, 4, 1], axis=0)
    rows = np.repeat(np.arange(6), [1, 40, 3, 300, 9, 1])
    draws, candidates = draws[:, rows], enumerate_partitions(6)[:, rows]
    best = np.mean([distances.compute_distances(d, candidates, loss) for d in draws], axis=0).min()
    assert compute_expected_loss(find_point_estimate(draws, loss), draws, loss) == pytest.approx(
        best, abs=1e-12
    )


@parametrize_loss
def test_no_single_move_or_merge_improves_the_estimate(loss):
    rng = np.random.default_rng(5)
    draws = create_noisy_draws(rng, rng.integers(4, size=(2, 40)), 30, 0.3)
    labels = find_point_estimate(draws, loss)
    clusters = range(labels.max() + 2)
    moves = [np.where(np.arange(40) == row, k, labels) for row in range(40) for k in clusters]
    merges = [np.where(labels == j, k, labels) for j, k in combinations(clusters, 2)]
    neighbors = np.array(moves + merges)
    best = np.mean([distances.compute_distances(d, neighbors, loss) for d in draws], axis=0).min()
    assert compute_expected_loss(labels, draws, loss) <= best + 1e-12


@parametrize_loss
def test_estimate_recovers_a_partition_that_no_draw_equals(loss):
    rng = np.random.default_rng(6)
    true_labels = rng.permutation(np.repeat(np.arange(10), np.arange(3000, 2000, -100)))
    draws = create_noisy_draws(rng, true_labels, 100, 0.1)
    # Every draw also merges two clusters, so the search must split.
    for draw in draws:
        target, source = (
            np.bincount(draw[true_labels == k]).argmax() for k in rng.permutation(10)[:2]
        )
        draw[draw == source] = target
    labels = find_point_estimate(draws, loss)
    assert labels.dtype == np.int32
    np.testing.assert_array_equal(labels, true_labels)


def test_singleton_clusters_are_found_when_the_tables_are_full():
    rng = np.random.default_rng(7)
    draws = np.hstack([np.tile(np.arange(40) % 4, (200, 1)), rng.integers(4, size=(200, 30))])
    expected = np.append(np.arange(40) % 4, np.arange(4, 34))
    np.testing.assert_array_equal(find_point_estimate(draws, "binder", table_budget=0), expected)


@parametrize_loss
@pytest.mark.parametrize(
    ("draws", "expected"),
    [
        ([[3], [0]], [0]),
        ([[255, 7, 7]], [1, 0, 0]),
        ([[2, 2, 2], [0, 0, 0]], [0, 0, 0]),
        ([[0, 1, 2], [5, 4, 3]], [0, 1, 2]),
    ],
)
def test_estimate_of_a_certain_partition(loss, draws, expected):
    assert find_point_estimate(np.array(draws, np.uint8), loss).tolist() == expected


@pytest.mark.parametrize("loss", ["vi", "binder"])
@pytest.mark.parametrize("max_multiplicity", [5, 20_000])
def test_multiplicities_equal_repeated_rows(loss, max_multiplicity):
    rng = np.random.default_rng(0)
    draws = np.where(rng.random((9, 40)) < 0.8, np.arange(40) % 3, rng.integers(5, size=(9, 40)))
    weights = rng.integers(1, max_multiplicity, 40)
    repeated = draws.repeat(weights, 1)
    labels = find_point_estimate(draws, loss, weights=weights)
    expected = find_point_estimate(repeated, loss)
    np.testing.assert_array_equal(labels.repeat(weights), expected)
    np.testing.assert_array_equal(
        distances.compute_certainty(labels, draws, weights).repeat(weights),
        distances.compute_certainty(expected, repeated),
    )


@pytest.mark.parametrize("spacing", [0.5, 1.5, 3, 8])
def test_the_dense_search_attains_the_loss_of_the_general_search(spacing):
    """The draws are independent across rows, from overlapping to separate components."""
    rng = np.random.default_rng(0)
    loss, centers = "vi", spacing * np.array([0, 1, 2, 10, 11])
    logits = -((rng.normal(rng.choice(centers, 150))[:, None] - centers) ** 2) / 2
    draws = (logits + rng.gumbel(size=(99, *logits.shape))).argmax(2).astype(np.uint8)
    assert can_search_densely(draws, loss) and not can_search_densely(draws, "binder")
    dense, general = (
        distances.compute_distances(
            remove_unsupported_clusters(search(draws, loss), draws, shared_components=True),
            draws,
            loss,
        )
        for search in (find_dense_point_estimate, find_point_estimate)
    )
    difference = dense - general
    assert difference.mean() <= difference.std() / np.sqrt(len(draws))
