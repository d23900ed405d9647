"""The choice of a plan, in made-up worlds where the loss on unseen photos can be counted."""

import numpy as np
import pytest
import torch

from quickvit.accelerate.loss_bound import best_plan, make_plan, make_trial
from quickvit.inference.cascade import margin


def world(photos, classes, strength, noises, seed):
    """Calibrated logits of an original, and of views that see its evidence through more noise."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (photos,), generator=generator)
    evidence = strength * torch.eye(classes)[labels] + torch.randn(photos, classes, generator=generator)
    views = [(evidence + n * torch.randn(photos, classes, generator=generator)) * strength / (1 + n**2) for n in noises]
    return labels, strength * evidence, views


@pytest.mark.parametrize(("classes", "strength"), [(2, 3.0), (10, 2.8), (37, 3.8)])
def test_400_photos_keep_the_loss_bound_without_wasting_it(classes, strength):
    noises, seconds = (0.8, 0.6, 0.5, 0.4, 0.15, 0.0), (0.15, 0.2, 0.25, 0.3, 0.6, 1.0)
    _, unseen_original, unseen = world(10_000, classes, strength, noises, seed=1000)
    truth = unseen_original.softmax(1).numpy()  # here these are the real chances of each label
    losses, speedups = [], []
    for seed in range(40):
        labels, original, views = world(400, classes, strength, noises, seed)
        trials = [make_trial(n, view, original, labels) for n, view in enumerate(views)]
        plans = [plan for trial in trials if (plan := best_plan(trial, trials, seconds, 0.01)).is_within]
        plan = min(plans, key=lambda plan: plan.seconds)
        first, last = (
            (unseen[stage.name] / stage.temperature).softmax(1).numpy()
            for stage in (plan.first, plan.second or plan.first)
        )
        answers = np.where(margin(first) < plan.threshold, last.argmax(1), first.argmax(1))
        losses.append(np.mean(truth.max(1) - truth[np.arange(len(truth)), answers]))
        speedups.append(1 / plan.seconds)
    assert np.mean(np.array(losses) <= 0.01) >= 0.85 and max(losses) < 0.015
    assert np.median(losses) > 0.002 and np.median(speedups) > 1.5


def test_a_student_that_errs_elsewhere_but_less_often_is_no_loss():
    labels, _, (original, student) = world(400, 10, 4.0, (0.9, 0.6), seed=0)
    assert (original.argmax(1) != student.argmax(1)).float().mean() > 0.1
    assert make_plan(make_trial("view", student, original, labels), None, {"view": 1.0}, 0.01).is_within


def test_labels_veto_an_original_that_is_right_more_often_than_it_says():
    labels = torch.arange(400) % 2
    original, view = 0.02 * torch.eye(2)[labels], torch.eye(2)[labels]
    view[:60] = view[:60].flip(1)
    plan = make_plan(make_trial("view", view, original, labels), None, {"view": 1.0}, 0.01)
    assert plan.loss_bound < 0.01 and plan.val_loss == 0.15 and not plan.is_within


def test_on_balanced_accuracy_a_stage_cannot_give_up_a_rare_class():
    labels = (torch.arange(2000) < 20).long()
    original = 8 * torch.eye(2)[labels]
    view = original.clone()
    view[:6] = view[:6].flip(1)  # 0.3 points of accuracy, but 15 of balanced accuracy
    plans = [make_plan(make_trial("view", view, original, labels, each), None, {"view": 1.0}, 0.01) for each in (0, 1)]
    assert plans[0].is_within and not plans[1].is_within
    assert [plan.val_loss for plan in plans] == pytest.approx([0.003, 0.15])
