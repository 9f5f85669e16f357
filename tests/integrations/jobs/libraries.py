"""Scripts written for torch's loader, under `stoker run`: the Trainer, timm, and others."""

import contextlib
import io
import os
import tarfile
import warnings
from pathlib import Path

import datasets
import numpy as np
import timm.data
import torch
import transformers
import webdataset
from integration_kit import run_checks, runs_on_stoker, same
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

warnings.simplefilter("ignore")


def on_both_engines(measure):
    ours = measure()
    os.environ["STOKER_DISABLE"] = "1"
    try:
        return ours, measure()
    finally:
        del os.environ["STOKER_DISABLE"]


def assert_equal_batches(make):
    def read():
        torch.manual_seed(0)
        loader = make()
        return [batch for _ in range(2) for batch in loader], loader

    (ours, loader), (stocks, _) = on_both_engines(read)
    assert ours
    torch.testing.assert_close(ours, stocks, rtol=0, atol=0)
    return loader


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(64, 2)
        self.seen = []

    def forward(self, input_ids, labels):
        self.seen.append(input_ids[:, 0].tolist())
        logits = self.embedding(input_ids)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def train(dataset, checkpoint=None):
    torch.manual_seed(0)
    arguments = transformers.TrainingArguments(
        "runs",
        max_steps=10,
        save_steps=4,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        learning_rate=0.1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model := Tiny(), arguments, train_dataset=dataset)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train(checkpoint)
    return model.seen, model.embedding.weight.tolist(), trainer


def assert_trains_and_resumes(dataset):
    (seen, weights, trainer), stocks = on_both_engines(lambda: train(dataset))
    assert trainer.callback_handler.train_dataloader.stats().batches >= 10
    same((seen, weights), stocks[:2])
    return seen, weights


def texts():
    rows = {"input_ids": [[n, 40 + n % 2] for n in range(24)], "labels": [0, 1] * 12}
    return datasets.Dataset.from_dict(rows)


def check_the_trainer_on_a_map_style_dataset():
    seen, weights = assert_trains_and_resumes(texts())
    for step in (4, 8):
        same(train(texts(), f"runs/checkpoint-{step}")[:2], (seen[step:], weights))
    trainer = train(texts(), "runs/checkpoint-8")[2]
    logits = trainer.model.embedding(torch.tensor(texts()[:]["input_ids"]))
    same(trainer.predict(texts()).predictions.tolist(), logits.tolist())


def check_the_trainer_on_a_stream():
    stream = texts().to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=4)
    seen, weights = assert_trains_and_resumes(stream)
    same(train(stream, "runs/checkpoint-4")[:2], (seen[4:], weights))


def pictures():
    rng = np.random.default_rng(0)
    for number in range(12):
        (folder := Path("pictures", f"class{number % 3}")).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (90, 80 + number, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return "pictures"


def check_image_folder_with_v2_transforms():
    steps = [v2.ToImage(), v2.Resize((64, 64)), v2.ToDtype(torch.float32, scale=True)]
    folder = ImageFolder(pictures(), v2.Compose(steps))
    loader = assert_equal_batches(lambda: DataLoader(folder, 5, shuffle=True, num_workers=2))
    assert runs_on_stoker(iter(loader))
    same(*on_both_engines(lambda: type(next(iter(loader))[0])))
    unbatched = next(iter(DataLoader(folder, None, num_workers=1)))
    assert type(unbatched[0]) is tv_tensors.Image


def check_random_v2_transforms_differ_by_sample_and_epoch():
    steps = [v2.ToImage(), v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ColorJitter(1)]
    folder = ImageFolder(pictures(), v2.Compose(steps))
    loader = DataLoader(folder, 4, sampler=[0] * 8, num_workers=2)
    images = torch.cat([images for _ in range(2) for images, _ in loader])
    same(len(images.flatten(1).unique(dim=0)), 16)


def check_timms_loaders():
    def make(**options):
        dataset = timm.data.create_dataset("", pictures())
        common = {"num_workers": 2, "device": torch.device("cpu"), "no_aug": True}
        return timm.data.create_loader(dataset, (3, 96, 96), 5, **common | options)

    for options in (
        {"use_prefetcher": False},
        {"use_prefetcher": True, "is_training": True},
        {"use_prefetcher": False, "is_training": True, "use_multi_epochs_loader": True},
    ):
        loader = assert_equal_batches(lambda options=options: make(**options))
        assert getattr(loader, "loader", loader).stats().batches >= 4


def check_webdataset():
    for shard in range(4):
        with tarfile.open(f"{shard}.tar", "w") as archive:
            for number in range(5 * shard, 5 * shard + 5):
                text = str(number).encode()
                member = tarfile.TarInfo(f"{number}.cls")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))
    shards = webdataset.WebDataset("{0..3}.tar", shardshuffle=False).decode().to_tuple("cls")
    loader = assert_equal_batches(lambda: DataLoader(shards, 3, num_workers=2))
    same(sorted(torch.cat([batch[0] for batch in loader]).tolist()), list(range(20)))
    batched = shards.compose(webdataset.batched(5))
    fluid = assert_equal_batches(lambda: webdataset.WebLoader(batched, None, num_workers=2))
    same(fluid.pipeline[0].stats().batches, 8)


def check_torchdatas_loader_stays_as_it_is():
    from torchdata.stateful_dataloader import StatefulDataLoader

    with contextlib.redirect_stderr(io.StringIO()) as errors:
        loader = StatefulDataLoader(range(6), 2)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    same([batch.tolist() for batch in loader], [[2, 3], [4, 5]])
    assert "StatefulDataLoader stays on torch's" in errors.getvalue()


def check_the_trainers_reporters_get_the_loaders_rates():
    from stoker.callbacks import TrainerStats

    class Reporter(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, **more):
            reported.append(logs["loader/epoch/wait_share"])

    reported = []
    options = {"max_steps": 4, "logging_steps": 2, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments("runs", report_to=[], **options)
    callbacks = [Reporter(), TrainerStats()]
    trainer = transformers.Trainer(Tiny(), arguments, train_dataset=texts(), callbacks=callbacks)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
    same([entry["loader/epoch/wait_share"] for entry in trainer.state.log_history], reported)
    same(len(reported), 3)


if __name__ == "__main__":
    run_checks(globals())
