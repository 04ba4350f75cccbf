import pytest
import torch
from builders import SMALL_CFG_TEXT

from darknet_py import Darknet, DarknetError, Loss, decode

TARGET_ROW = [1, 2, 0.5, 0.4, 0.3, 0.2]


def test_loss_returns_mean_over_images(small_cfg):
    model = Darknet(small_cfg).eval()
    images = torch.rand(1, 3, 64, 64)
    single_image_loss = Loss(model)(model(images), torch.tensor([[0, *TARGET_ROW[1:]]]))
    batch_loss = Loss(model)(
        model(images.repeat(2, 1, 1, 1)), torch.tensor([TARGET_ROW, [0, *TARGET_ROW[1:]]])
    )
    torch.testing.assert_close(batch_loss, single_image_loss)
    torch.testing.assert_close(
        single_image_loss.total,
        single_image_loss.box + single_image_loss.objectness + single_image_loss.classes,
    )


def test_loss_infers_input_size_from_maps_unless_size_is_passed(small_cfg):
    model = Darknet(small_cfg)
    maps, targets = model(torch.rand(2, 3, 96, 160)), torch.tensor([TARGET_ROW])
    expected = Loss(Darknet(small_cfg, size=(160, 96)))(maps, targets)
    assert Loss(model)(maps, targets) == expected != Loss(model)(maps, targets, size=(159, 95))
    with pytest.raises(DarknetError, match="width first"):
        Loss(model)(maps, targets, size=(96, 160))


def test_loss_uses_cfg_loss_name_unless_overridden(small_cfg):
    small_cfg.write_text(SMALL_CFG_TEXT.replace("hue=0.1", "loss=l1"))
    model = Darknet(small_cfg)
    assert [Loss(model).name, Loss(torch.nn.DataParallel(model), "mse").name] == ["l1", "mse"]
    with pytest.raises(DarknetError, match=r"expected one of .+, got 'l2'"):
        Loss(model, "l2")


@pytest.mark.parametrize(
    ("row", "expected_message"),
    [
        (TARGET_ROW[1:], r"expected shape \(N, 6\)"),
        ([2, *TARGET_ROW[1:]], r"expected an image index in 0\.\.1,"),
        ([0, 3, *TARGET_ROW[2:]], r"expected a class id in 0\.\.2,"),
        ([0, -2, *TARGET_ROW[2:]], "expected a class id"),
        ([0, 0, 32, 20, 10, 10], r"expected a centre in 0\.\.1"),
        ([0, 0, 0.5, 0.5, 0, 0.1], "expected a size"),
        ([0, 0, 0.5, 0.5, float("nan"), 0.1], "expected a size"),
    ],
)
def test_loss_rejects_invalid_targets(small_cfg, row, expected_message):
    model = Darknet(small_cfg)
    with pytest.raises(DarknetError, match=expected_message):
        Loss(model)(model(torch.rand(2, 3, 64, 64)), torch.tensor([row]))


def test_loss_and_decode_backpropagate_after_first_call_in_inference_mode(small_cfg):
    model = Darknet(small_cfg)
    loss, images = Loss(model), torch.rand(2, 3, 32, 224)
    with torch.inference_mode():
        loss(model(images), torch.tensor([TARGET_ROW]))
    decode(model, model(images)).xyxy.sum().backward()
    loss(model(images), torch.empty(0, 6)).total.backward()
    assert model.module_list[0].conv.weight.grad.isfinite().all()
