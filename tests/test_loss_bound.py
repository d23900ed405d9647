"""The choice of a plan, in made-up worlds where the loss on unseen photos can be counted."""

import numpy as np
import pytest
import torch

from quickvit.accelerate.loss_bound import Planner, Reference, Trial, loss_bounds, make_trial, photos_needed
from quickvit.inference.cascade import margin
from quickvit.task import SingleLabel

NOISES, SECONDS = (0.8, 0.6, 0.5, 0.4, 0.15, 0.0), (0.15, 0.2, 0.25, 0.3, 0.6, 1.0)


def world(photos, shares, strength, noises, seed):
    """Logits of an original, and of stages that see its evidence through more noise. As after a balanced loss, they are
    calibrated for classes that are equally common."""
    generator, classes = torch.Generator().manual_seed(seed), len(shares)
    labels = torch.tensor(shares).float().multinomial(photos, replacement=True, generator=generator)
    evidence = strength * torch.eye(classes)[labels] + torch.randn(photos, classes, generator=generator)
    views = [(evidence + n * torch.randn(photos, classes, generator=generator)) * strength / (1 + n**2) for n in noises]
    return labels, strength * evidence, views


def reference_for(original, labels, is_balanced=False):
    return Reference(original, labels, np.arange(len(original)), len(original), is_balanced)


def plan_alone(logits, original, labels, is_balanced=False):
    reference = reference_for(original, labels, is_balanced)
    return Planner(reference, {"stage": 1.0}, 0.01).plan(make_trial("stage", logits, SingleLabel(), reference), None)


def searches(shares, strength, max_loss, labelled, unlabelled=0, count=40):
    """Each search's true loss of balanced accuracy, and its speed-up."""
    truth, unseen_original, unseen = world(20_000, [1] * len(shares), strength, NOISES, seed=1000)
    chances, outcomes = unseen_original.softmax(1).numpy(), []  # here these are the real chances of each label
    for seed in range(count):
        labels, original, views = world(labelled + unlabelled, shares, strength, NOISES, seed)
        reference = reference_for(original, labels[:labelled], is_balanced=len(set(shares)) > 1)
        trials = [make_trial(n, view, SingleLabel(), reference) for n, view in enumerate(views)]
        plans = (Planner(reference, SECONDS, max_loss).best_plan(trial, trials) for trial in trials)
        plan = min((plan for plan in plans if plan.is_within), key=lambda plan: plan.seconds)
        first, last = (unseen[stage.name].softmax(1).numpy() for stage in (plan.first, plan.second or plan.first))
        answers = np.where(margin(first) < plan.threshold, last.argmax(1), first.argmax(1))
        outcomes.append((np.mean(chances.max(1) - chances[np.arange(len(truth)), answers]), 1 / plan.seconds))
    return np.transpose(outcomes)


@pytest.mark.parametrize(("shares", "strength"), [([1] * 2, 3.0), ([1] * 37, 3.8), ([20, 4, 3, 2, 1], 2.8)])
def test_400_photos_keep_the_loss_bound_without_wasting_it(shares, strength):
    losses, speedups = searches(shares, strength, 0.01, labelled=400)
    assert np.mean(losses <= 0.01) >= 0.8 and max(losses) < 0.02
    assert np.median(losses) > 0.003 and np.median(speedups) > 1.5


def test_unlabelled_photos_tighten_the_bound_and_it_still_holds():
    few, many = (searches([1] * 10, 2.8, 0.01, 200, unlabelled, count=15) for unlabelled in (0, 1800))
    assert np.median(many[0]) > 1.4 * np.median(few[0]) and np.median(many[1]) > np.median(few[1])
    assert np.mean(many[0] <= 0.01) >= 0.8 and max(many[0]) < 0.013


def test_a_threshold_that_another_file_needs_is_obeyed():
    labels, original, (view,) = world(400, [1] * 10, 2.8, (0.5,), seed=0)
    reference = reference_for(original, labels)
    trials = [make_trial(name, each, SingleLabel(), reference) for name, each in enumerate((view, original))]
    planner = Planner(reference, SECONDS, 0.02)
    own = planner.plan(*trials)
    raised = planner.plan(*trials, min_threshold=own.threshold + 0.2)
    assert raised.threshold == own.threshold + 0.2 and raised.is_within
    assert raised.passed_on == np.mean(trials[0].margins < raised.threshold) > own.passed_on


def test_repeats_of_a_photo_prove_no_more_than_the_photo_does():
    losses, labels = np.random.default_rng(0).exponential(0.02, (1, 100)), torch.arange(100) % 2
    once = reference_for(torch.zeros(100, 2), labels)
    thrice = Reference(torch.zeros(300, 2), labels, np.tile(np.arange(100), 3), 100)
    assert loss_bounds(np.tile(losses, 3), thrice) == pytest.approx(loss_bounds(losses, once))


def test_the_photos_that_it_asks_for_are_just_enough():
    needed = photos_needed(0.01, 1.0)
    answers = [8 * torch.eye(2)[torch.arange(count) % 2] for count in (needed - 1, needed)]
    assert [plan_alone(each, each, each.argmax(1)).is_within for each in answers] == [False, True]


def test_a_student_that_errs_elsewhere_but_less_often_is_no_loss():
    labels, _, (original, student) = world(400, [1] * 10, 4.0, (0.9, 0.6), seed=0)
    assert (original.argmax(1) != student.argmax(1)).float().mean() > 0.05
    assert plan_alone(student, original, labels).is_within


def test_labels_veto_an_original_that_is_right_more_often_than_it_says():
    labels = torch.arange(400) % 2
    original, view = 0.02 * torch.eye(2)[labels], torch.eye(2)[labels]
    view[:60] = view[:60].flip(1)
    plan = plan_alone(view, original, labels)
    assert plan.loss_bound < 0.01 and plan.val_loss == 0.15 and not plan.is_within


def test_on_balanced_accuracy_a_stage_cannot_give_up_a_rare_class():
    labels = (torch.arange(2000) < 20).long()
    original = 8 * torch.eye(2)[labels]
    view = original.clone()
    view[:6] = view[:6].flip(1)  # 0.3 points of accuracy, but 15 of balanced accuracy
    plans = [plan_alone(view, original, labels, is_balanced) for is_balanced in (False, True)]
    assert plans[0].is_within and not plans[1].is_within
    assert [plan.val_loss for plan in plans] == pytest.approx([0.003, 0.15])
    assert plans[1].expected_loss == pytest.approx(0.15, abs=0.02)


def test_a_threshold_is_judged_with_its_neighbours_and_not_with_far_higher_ones():
    reference, margins = reference_for(torch.zeros(400, 2), torch.arange(400) % 2), np.linspace(0.01, 1, 400)
    original = Trial(5, 0.0, margins, np.zeros(400), np.zeros(400))

    def passed_on(gains, losses):
        """The student gains on one run of photos, and loses on another."""
        expected = np.zeros(400)
        expected[gains], expected[losses] = -1, 0.5
        plan = Planner(reference, SECONDS, 0.01).plan(Trial(0, 0.0, margins, expected, np.zeros(400)), original)
        assert plan.is_within
        return plan.passed_on

    assert passed_on(gains=slice(200, 240), losses=slice(300, 310)) == 0
    assert passed_on(gains=slice(0, 20), losses=slice(100, 110)) > 0.25  # there, only the lowest few are within
