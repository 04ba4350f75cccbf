import pickle
from pathlib import Path

import torch
from builders import SMALL_CFG_TEXT, create_image, write_random_image
from torch.utils.data import DataLoader

from darknet_py import Darknet, DetectionDataset, collate


def test_detection_dataset_maps_labels_to_letterbox_and_model_classes(small_cfg):
    write_random_image(Path("d/a.png"), 200, 100)
    Path("d/a.txt").write_text("0 0.25 0.5 0.5 0.5")
    Path("d/classes.txt").write_text("triangle\n")
    small_cfg.write_text(SMALL_CFG_TEXT.replace("hue=0.1", "letter_box=1"))
    ((image, labels),) = DetectionDataset("d", Darknet(small_cfg), augment=False)
    assert labels.tolist() == [[2, 0.25, 0.5, 0.5, 0.25]]
    assert image.shape == (3, 64, 64)
    torch.testing.assert_close(
        image[:, 16, 0], torch.tensor(create_image(200, 100)[0, 0, ::-1].copy()) / 255
    )


def test_collate_prefixes_labels_with_image_index():
    labels = [torch.ones(2, 5), torch.ones(0, 5), torch.ones(1, 5)]
    images, targets = collate([(torch.zeros(3, 4, 4), image_labels) for image_labels in labels])
    assert images.shape == (3, 3, 4, 4) and targets.dtype == torch.float32
    assert targets.tolist() == [[image_index, 1, 1, 1, 1, 1] for image_index in (0, 0, 2)]


def test_detection_dataset_augmentation_depends_on_torch_seed_and_epoch(small_cfg, shapes_data):
    dataset = pickle.loads(pickle.dumps(DetectionDataset(shapes_data, Darknet(small_cfg))))

    def load_first_batches():
        torch.manual_seed(0)
        loader = DataLoader(dataset, 4, collate_fn=collate)
        return [next(iter(loader))[0] for _ in range(2)]

    (first_epoch, second_epoch), (repeated_epoch, _) = load_first_batches(), load_first_batches()
    assert first_epoch.equal(repeated_epoch) and not first_epoch.equal(second_epoch)
    valid_dataset = DetectionDataset(shapes_data, Darknet(small_cfg), "valid")
    assert len(valid_dataset) == 20 and valid_dataset[0][0].equal(valid_dataset[0][0])


def test_data_loader_workers_return_same_batches_as_main_process(small_cfg, shapes_data):
    dataset = DetectionDataset(shapes_data, Darknet(small_cfg), "valid")
    actual, expected = (
        list(DataLoader(dataset, 8, collate_fn=collate, num_workers=worker_count))
        for worker_count in (1, 0)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
