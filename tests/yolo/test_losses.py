import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import create_cfg_text, parse_graph

from darknet_py import Darknet, Loss
from darknet_py.network.heads import HEAD_TYPES, Yolo
from darknet_py.network.loss_settings import IOU_LOSSES
from darknet_py.network.settings import LOSSES
from darknet_py.yolo.losses.registry import LOSS_FUNCTIONS, get_loss_names

ANCHORS = ((10, 12), (20, 16), (24, 30), (50, 40))
HEADS = [Yolo(2, ANCHORS, (2, 3)), Yolo(2, ANCHORS, (0, 1))]
W, H = 96, 64  # the input width and height


def compute_loss_terms(maps, rows, loss_name="darknet", heads=HEADS, **settings):
    """Return the loss terms, summed over the images, of a network with `heads`."""
    layers = "[convolutional] "
    for head, head_map in zip(heads, maps, strict=True):
        keys = {"classes": head.classes, "num": len(head.anchors), "scale_x_y": head.scale_x_y}
        keys |= {"new_coords": int(head.new_coords), "mask": ",".join(map(str, head.mask))}
        keys |= {"anchors": ",".join(map(str, np.ravel(head.anchors))), **settings}
        layers += f"[route] layers=0 [convolutional] filters={head.channels} "
        layers += f"stride={W // head_map.shape[3]} [yolo] " + "".join(
            f"{key}={value} " for key, value in keys.items()
        )
    loss = Loss(Darknet(parse_graph(create_cfg_text(layers, W, H))), loss_name)
    return len(maps[0]) * torch.stack(loss(maps, torch.tensor(np.reshape(rows, (-1, 6)))))


def create_random_maps(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(2, 14, H // stride, W // stride, generator=generator).requires_grad_()
        for stride in (32, 16)
    ]


def compute_sigmoid(x):
    return 1 / (1 + math.exp(-x))


def compute_bce(logit, target):
    return -target * math.log(compute_sigmoid(logit)) - (1 - target) * math.log(
        1 - compute_sigmoid(logit)
    )


def compute_iou(a, b):
    width, height = (
        max(
            0,
            min(a[axis] + a[axis + 2] / 2, b[axis] + b[axis + 2] / 2)
            - max(a[axis] - a[axis + 2] / 2, b[axis] - b[axis + 2] / 2),
        )
        for axis in (0, 1)
    )
    return width * height / (a[2] * a[3] + b[2] * b[3] - width * height)


def compute_reference_loss(maps, rows, loss_name):
    """Compute the loss terms by the formulas in docs/yolov3.md, one prediction at a time."""
    box = objectness = classes = 0
    for head_map, head in zip(maps, HEADS, strict=True):
        grid_height, grid_width = head_map.shape[2:]
        for image_index, mask_index, row, column in np.ndindex(2, 2, grid_height, grid_width):
            tx, ty, tw, th, to, *logits = head_map[
                image_index, 7 * mask_index : 7 * mask_index + 7, row, column
            ].tolist()
            anchor_index, (anchor_width, anchor_height) = (
                head.mask[mask_index],
                ANCHORS[head.mask[mask_index]],
            )
            image_targets = [target for target in rows if target[0] == image_index]
            cell_targets = [
                target
                for target in image_targets
                if (int(target[2] * grid_width), int(target[3] * grid_height)) == (column, row)
            ]

            def compute_anchor_iou(target, index):
                return compute_iou((0, 0, target[4] * W, target[5] * H), (0, 0, *ANCHORS[index]))

            candidate_indices = head.mask if loss_name == "mse" else range(4)
            assigned_targets = [
                target
                for target in cell_targets
                if max(
                    candidate_indices,
                    key=lambda index, target=target: compute_anchor_iou(target, index),
                )
                == anchor_index
            ]
            if not assigned_targets:
                decoded_box = (
                    (column + compute_sigmoid(tx)) / grid_width,
                    (row + compute_sigmoid(ty)) / grid_height,
                    anchor_width * math.exp(tw) / W,
                    anchor_height * math.exp(th) / H,
                )
                if loss_name == "mse":
                    objectness += (
                        0.5
                        * compute_bce(to, 0)
                        * all(
                            compute_anchor_iou(target, anchor_index) < 0.5
                            for target in cell_targets
                        )
                    )
                else:
                    objectness += compute_bce(to, 0) * all(
                        compute_iou(decoded_box, target[2:]) <= 0.5 for target in image_targets
                    )
                continue
            for _, _, x, y, w, h in assigned_targets:
                x, y, dw, dh = (
                    x * grid_width - column,
                    y * grid_height - row,
                    tw - math.log(w * W / anchor_width),
                    th - math.log(h * H / anchor_height),
                )
                box += (2 - w * h) * {
                    "darknet": compute_bce(tx, x) + compute_bce(ty, y) + (dw**2 + dh**2) / 2,
                    "l1": compute_bce(tx, x) + compute_bce(ty, y) + abs(dw) + abs(dh),
                    "mse": 2.5
                    * (
                        (compute_sigmoid(tx) - x) ** 2
                        + (compute_sigmoid(ty) - y) ** 2
                        + dw**2
                        + dh**2
                    ),
                }[loss_name]
            objectness += compute_bce(to, 1)
            classes += sum(
                compute_bce(logit, any(target[1] == class_id for target in assigned_targets))
                for class_id, logit in enumerate(logits)
            )
    return [box, objectness, classes]


@pytest.mark.parametrize("loss_name", ["darknet", "l1", "mse"])
@pytest.mark.parametrize("target_count", [0, 1, 5, 40])
def test_loss_matches_scalar_reference_implementation(loss_name, target_count):
    rng = np.random.default_rng(target_count)
    image_indices, class_ids = rng.integers(0, 2, target_count), rng.integers(0, 2, target_count)
    rows = np.column_stack(
        [
            image_indices,
            class_ids,
            rng.random((target_count, 2)),
            rng.uniform(0.05, 0.6, (target_count, 2)),
        ]
    )
    maps = create_random_maps(target_count)
    loss = compute_loss_terms(maps, rows, loss_name)
    assert loss.tolist() == pytest.approx(
        compute_reference_loss(maps, rows.tolist(), loss_name), rel=1e-5
    )
    loss.sum().backward()
    assert all(head_map.grad.isfinite().all() for head_map in maps)


def test_loss_matches_closed_form_values_for_cfg_loss_keys():
    maps_of_zeros, ln2 = [torch.zeros(1, 14, 4, 6)], math.log(2)
    row = [(0, 1, 1.5 / 6, 1.5 / 4, 10 / W, 24 / H)]  # twice anchor 0's height, at a cell's centre
    heads = [Yolo(2, ANCHORS[:2], (0, 1))]
    box, objectness, classes = compute_loss_terms(
        maps_of_zeros,
        row,
        heads=heads,
        iou_loss="iou",
        iou_normalizer=0.1,
        ignore_thresh=1,
        obj_normalizer=2,
    ).tolist()
    assert (box, objectness, classes) == pytest.approx((0.05, 2 * 48 * ln2, 2 * ln2))
    # With iou_thresh=0.3, both anchors are assigned to the target.
    assert compute_loss_terms(maps_of_zeros, row, heads=heads, iou_thresh=0.3)[2] == pytest.approx(
        4 * ln2
    )
    maps_of_ones = [torch.ones(1, 14, 4, 6)]
    smoothed_class_loss = compute_loss_terms(maps_of_ones, row, heads=heads, label_smooth_eps=0.2)[
        2
    ]
    assert smoothed_class_loss == pytest.approx(compute_bce(1, 0.1) + compute_bce(1, 0.9))


@pytest.mark.parametrize("iou_loss", ["mse", *IOU_LOSSES])
@pytest.mark.parametrize("options", [{}, {"scale_x_y": 1.2}, {"scale_x_y": 2, "new_coords": True}])
def test_loss_box_term_converges_to_target_box_under_gradient_descent(iou_loss, options):
    head = replace(Yolo(2, ANCHORS, (2,)), **options)
    head_map = torch.zeros(1, 7, 2, 3, requires_grad=True)
    optimizer = torch.optim.Adam([head_map], 0.05)
    for step in range(150):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 150)
        maps = [head_map.sigmoid() if head.new_coords else head_map]
        compute_loss_terms(maps, [(0, 0, 0.42, 0.3, 0.3, 0.4)], heads=[head], iou_loss=iou_loss)[
            0
        ].backward()
        optimizer.step()
    tx, _, tw, _ = head_map[0, :4, 0, 1].tolist()
    assert (1 + head.scale_x_y * (compute_sigmoid(tx) - 0.5) + 0.5) / 3 == pytest.approx(
        0.42, abs=0.005
    )
    assert (
        4 * compute_sigmoid(tw) ** 2 if head.new_coords else math.exp(tw)
    ) * 24 / W == pytest.approx(0.3, abs=0.005)


def test_loss_clips_gradient_to_max_delta_before_loss_scaling():
    def compute_box_gradient(scale, max_delta):
        maps = create_random_maps(0)
        loss = compute_loss_terms(
            maps, [0, 1, 0.4, 0.5, 0.3, 0.4], iou_loss="ciou", max_delta=max_delta
        )
        (scale * loss[0]).backward()
        return maps[0].grad / scale

    unclipped_gradient = compute_box_gradient(1, 0)
    assert unclipped_gradient.abs().max() > 0.01
    torch.testing.assert_close(
        compute_box_gradient(4096, 0.01), unclipped_gradient.clamp(-0.01, 0.01)
    )


def test_loss_registry_has_darknet_loss_for_every_head_and_all_losses_for_yolo():
    assert all("darknet" in LOSS_FUNCTIONS[head] for head in HEAD_TYPES)
    assert set(get_loss_names(HEADS[0])) == set(LOSSES)


@pytest.mark.parametrize("loss_name", ["darknet", "l1", "mse"])
def test_loss_has_no_background_gradient_in_crowd_region(loss_name):
    row, crowd = (
        (0, 1, 0.1, 0.1, 0.1, 0.2),
        (0, -1, 0.25, 0.5, 0.5, 1),
    )  # the crowd is the left half
    gradients = []
    for rows in ([row], [row, crowd]):
        maps = create_random_maps(0)
        compute_loss_terms(maps, rows, loss_name).sum().backward()
        gradients.append(maps[1].grad)
    expected, actual = gradients
    positive_gradient = expected[0, :7, 0, 0].clone()
    expected[0, :, :, :3] = 0
    expected[0, :7, 0, 0] = positive_gradient  # a target inside the crowd region keeps its gradient
    assert positive_gradient.all()
    torch.testing.assert_close(actual, expected)


def compute_ciou(a, b):
    enclosing_size = (
        max(a[axis] + a[axis + 2] / 2, b[axis] + b[axis + 2] / 2)
        - min(a[axis] - a[axis + 2] / 2, b[axis] - b[axis + 2] / 2)
        for axis in (0, 1)
    )
    aspect = 4 / math.pi**2 * (math.atan(a[2] / a[3]) - math.atan(b[2] / b[3])) ** 2
    distance = math.dist(a[:2], b[:2]) ** 2 / math.hypot(*enclosing_size) ** 2
    return compute_iou(a, b) - distance - aspect**2 / (1 - compute_iou(a, b) + aspect)


def compute_reference_aligned_loss(maps, rows):
    """Compute the aligned loss terms in docs/yolov3.md, one prediction at a time."""
    predictions = []
    for head_map, head in zip(maps, HEADS, strict=True):
        grid_height, grid_width = head_map.shape[2:]
        for image_index, mask_index, row, column in np.ndindex(2, 2, grid_height, grid_width):
            tx, ty, tw, th, to, *logits = head_map[
                image_index, 7 * mask_index : 7 * mask_index + 7, row, column
            ].tolist()
            anchor_width, anchor_height = np.divide(ANCHORS[head.mask[mask_index]], (W, H))
            centre = (
                (column + compute_sigmoid(tx)) / grid_width,
                (row + compute_sigmoid(ty)) / grid_height,
            )
            box = *centre, anchor_width * math.exp(tw), anchor_height * math.exp(th)
            cell = {
                "grid": (grid_width, grid_height),
                "cell_centre": (column + 0.5, row + 0.5),
                "anchor": (anchor_width, anchor_height),
            }
            predictions.append(
                SimpleNamespace(image_index=image_index, box=box, to=to, logits=logits, q=0, **cell)
            )
    for image_index, class_id, *target_box in rows:
        size_ratios = [
            np.exp(np.abs(np.log(np.divide(target_box[2:], prediction.anchor)))).max()
            for prediction in predictions
        ]
        candidates = [
            prediction
            for prediction, size_ratio in zip(predictions, size_ratios, strict=True)
            if prediction.image_index == image_index
            and size_ratio <= max(4, min(size_ratios))
            and np.abs(np.multiply(target_box[:2], prediction.grid) - prediction.cell_centre).max()
            < 1.5
        ]
        for candidate in candidates:
            candidate.iou = compute_iou(candidate.box, target_box)
            candidate.alignment = (
                compute_sigmoid(candidate.to) * compute_sigmoid(candidate.logits[int(class_id)])
            ) ** 0.5 * candidate.iou**3
        for candidate in sorted(candidates, key=lambda candidate: -candidate.alignment)[:4]:
            if candidate.iou > candidate.q:
                candidate.q, candidate.target_box, candidate.class_id = (
                    candidate.iou,
                    target_box,
                    class_id,
                )
    positives = [prediction for prediction in predictions if prediction.q]
    terms = (
        12
        * sum(
            positive.q * (1 - compute_ciou(positive.box, positive.target_box))
            for positive in positives
        ),
        sum(compute_bce(prediction.to, prediction.q) for prediction in predictions),
        sum(
            positive.q * compute_bce(logit, class_id == positive.class_id)
            for positive in positives
            for class_id, logit in enumerate(positive.logits)
        ),
    )
    return [term / max(sum(positive.q for positive in positives), 1) for term in terms]


@pytest.mark.parametrize("target_count", [0, 1, 5, 40])
@pytest.mark.parametrize("max_size", [0.02, 0.9])  # at 0.02, no anchor is similar in size
def test_aligned_loss_matches_scalar_reference_implementation(target_count, max_size):
    rng = np.random.default_rng(target_count)
    sizes = rng.uniform(0.01, max_size, (target_count, 2))
    rows = np.column_stack(
        [rng.integers(0, 2, (target_count, 2)), rng.random((target_count, 2)), sizes]
    )
    maps = create_random_maps(target_count)
    loss = compute_loss_terms(maps, rows, "aligned") / len(maps[0])
    assert loss.tolist() == pytest.approx(
        compute_reference_aligned_loss(maps, rows.tolist()), rel=1e-4
    )
    loss.sum().backward()
    assert all(head_map.grad.isfinite().all() for head_map in maps)


@pytest.mark.parametrize("options", [{}, {"scale_x_y": 2, "new_coords": True}])
def test_aligned_loss_converges_best_prediction_to_target_box_and_both_classes(options):
    head, target_box = replace(Yolo(3, ANCHORS, (2,)), **options), (0.42, 0.3, 0.3, 0.4)
    head_map = torch.zeros(1, 8, 2, 3, requires_grad=True)
    optimizer = torch.optim.Adam([head_map])
    for step in range(200):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 200)
        maps = [head_map.sigmoid() if head.new_coords else head_map]
        compute_loss_terms(
            maps, [(0, 0, *target_box), (0, 2, *target_box)], "aligned", [head]
        ).sum().backward()
        optimizer.step()
    tx, _, _, _, objectness, *classes = head_map[0, :, 0, 1].sigmoid().tolist()
    assert (1.5 + head.scale_x_y * (tx - 0.5)) / 3 == pytest.approx(0.42, abs=0.005)
    assert objectness > 0.9 and np.round(classes).tolist() == [1, 0, 1]


def test_aligned_loss_has_no_objectness_gradient_in_crowd_region():
    maps = create_random_maps(0)
    compute_loss_terms(maps, [(0, -1, 0.25, 0.5, 0.5, 1)], "aligned").sum().backward()
    objectness = maps[1].grad[0, 4]
    assert not objectness[:, :3].any() and objectness[:, 3:].all()
