"""Accelerate on two gloo ranks. It is imported before stoker, and nothing is installed."""

import copy
import itertools
import warnings

import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.data_loader import prepare_data_loader
from integration_data import Counting, Numbers, Threaded, flat, plain
from integration_kit import of_all_ranks, run_checks, same
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader as Stock

import stoker

warnings.simplefilter("ignore")


def accelerator(**options):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))


def check_prepare_and_skip_keep_the_engine_and_options():
    options = {"threads": 2, "memory": "1GB", "on_error": "skip"}
    loader = stoker.DataLoader(Threaded(12, bad=[11]), 3, num_workers=1, **options)
    prepared = accelerator().prepare(loader)
    same(of_all_ranks(plain(list(prepared))), [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10]]])
    same((prepared.stats().batches, loader.stats().batches), (2, 2))
    rest = skip_first_batches(prepared, 1)
    same(of_all_ranks(plain(list(rest))), [[[6, 7, 8]], [[9, 10]]])
    same({name: getattr(rest, name) for name in options}, options)
    same(plain(list(skip_first_batches(loader, 3))), [[9, 10]])


def check_a_stock_loader_stays_stock():
    assert type(accelerator().prepare(Stock(Numbers(4))).base_dataloader) is Stock


def check_the_batches_are_stocks_in_every_mode():
    def batches(kind, dataset, **options):
        torch.manual_seed(0)
        shuffle = isinstance(dataset, Numbers)
        prepared = accelerator(**options).prepare(kind(dataset, 4, shuffle, num_workers=1))
        assert type(prepared.base_dataloader) is kind
        passes = [prepared, skip_first_batches(prepared, 1), prepared]
        return [plain(list(one)) for one in passes], torch.rand(1).item()

    modes = [{}, {"split_batches": True}, {"even_batches": False}, {"use_seedable_sampler": True}]
    cases = [(Numbers(19), mode) for mode in [*modes, {"dispatch_batches": True}]]
    for dataset, mode in [*cases, (Counting(19), {}), (Counting(19), {"dispatch_batches": False})]:
        ours, stocks = (batches(kind, dataset, **mode) for kind in (stoker.DataLoader, Stock))
        same((mode, ours), (mode, stocks))


def check_gather_for_metrics_and_gather_are_exact():
    for count in (3, 37):
        running = accelerator()
        prepared = running.prepare(stoker.DataLoader(Numbers(count), 4, num_workers=1))
        steps = [(batch, running.gather_for_metrics(batch)) for batch in prepared]
        own, gathered = map(torch.cat, zip(*steps, strict=True))
        same(gathered.tolist(), list(range(count)))
        same(prepared.gather(own).tolist(), list(range(count)))


def check_save_state_resumes_mid_epoch():
    def start():
        torch.manual_seed(0)
        running = accelerator(use_stateful_dataloader=True)
        loader = stoker.DataLoader(Numbers(24), 2, shuffle=True, num_workers=1)
        return running, running.prepare(loader)

    running, prepared = start()
    assert type(prepared.base_dataloader) is stoker.DataLoader
    whole = []
    for batch in prepared:
        whole.append(batch.tolist())
        if len(whole) == 2:
            running.save_state("state")
            running.wait_for_everyone()
    following = plain(list(prepared))
    running, prepared = start()
    running.load_state("state")
    same(plain(list(prepared)), whole[2:])
    same(plain(list(prepared)), following)


def check_save_state_resumes_a_stream_that_rank_0_deals_out():
    assert_stream_resumes(dispatch_batches=True)


def check_save_state_resumes_a_stream_that_each_rank_reads():
    assert_stream_resumes(dispatch_batches=False)


def assert_stream_resumes(**options):
    def start():
        running = accelerator(use_stateful_dataloader=True, **options)
        return running, running.prepare(stoker.DataLoader(Counting(16), 2))

    running, prepared = start()
    whole = []
    for batch in prepared:
        whole.append(batch.tolist())
        running.save_state(f"state-{len(whole)}")
    running.wait_for_everyone()
    for steps in (1, 3, 4):
        running, prepared = start()
        running.load_state(f"state-{steps}")
        same(plain(list(prepared)), whole[steps:] or whole)


def check_a_mix_takes_one_source_a_step():
    mix = stoker.Mix([Numbers(12), Numbers(8, 100)], batch_sizes=[3, 2])
    prepared = accelerator().prepare(stoker.DataLoader(mix, shuffle=True, num_workers=1))
    own = plain(list(prepared))
    first, second = of_all_ranks(own)
    same([batch[0] >= 100 for batch in first], [batch[0] >= 100 for batch in second])
    same(sorted(flat(first + second)), [*range(12), *range(100, 108)])
    assert plain(list(prepared)) != own
    prepared.set_epoch(0)
    same(plain(list(skip_first_batches(prepared, 1))), own[1:])


def check_a_zip_of_prepared_loaders():
    loaders = accelerator().prepare(*(stoker.DataLoader(Numbers(4, at), 2) for at in (0, 100)))
    steps = of_all_ranks(plain(list(stoker.Zip(loaders))))
    same(steps, [[[[0, 1], [100, 101]]], [[[2, 3], [102, 103]]]])


def check_a_prepared_loader_can_be_copied():
    prepared = accelerator().prepare(stoker.DataLoader(Numbers(8), 2, threads=2))
    twin = copy.deepcopy(prepared)
    same((twin.threads, plain(list(twin))), (2, plain(list(prepared))))


def check_a_shard_sampler_is_sharded_once():
    if torch.distributed.get_rank() == 0:
        stoker.pack(list(range(44)), "pack", num_workers=0)
    torch.distributed.barrier()
    pack = stoker.Packed("pack")
    for kind, ranks in itertools.product(
        (stoker.DataLoader, Stock), [{}, {"num_replicas": 1, "rank": 0}]
    ):
        running = accelerator()
        prepared = running.prepare(kind(pack, 8, sampler=pack.shard_sampler(**ranks)))
        gathered = [running.gather_for_metrics(batch).tolist() for batch in prepared]
        same(sorted(flat(gathered)), list(range(44)))


def check_a_stream_that_was_given_its_ranks_is_not_dealt_out_again():
    ranks = {"rank": torch.distributed.get_rank(), "num_replicas": 2}
    loader = stoker.DataLoader(stoker.Stream([range(8), range(8, 16)], iter, **ranks), 2)
    batches = plain(list(accelerator().prepare(loader)))
    same(sorted(flat(flat(of_all_ranks(batches)))), list(range(16)))


def check_ranks_that_split_a_model_get_the_same_batches():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    accelerator()
    for kind in (stoker.DataLoader, Stock):
        stream = kind(stoker.Stream([range(8), range(8, 16)], iter), 2)
        for loader in (stream, kind(Numbers(16), batch_sampler=stoker.Buckets([5] * 16, 20))):
            prepared = prepare_data_loader(loader, torch_device_mesh=mesh)
            first, second = of_all_ranks(plain(list(prepared)))
            same((first, sorted(flat(first))), (second, list(range(16))))


def check_under_install():
    """Last, since there is no way back from `install`."""
    stoker.install()
    prepared = accelerator().prepare(Stock(Numbers(8), 2))
    same(of_all_ranks(plain(list(prepared))), [[[0, 1], [4, 5]], [[2, 3], [6, 7]]])
    same(prepared.stats().batches, 2)
    kept = accelerator(use_stateful_dataloader=True).prepare(Stock(Numbers(8), 2))
    same(type(kept.base_dataloader).__name__, "StatefulDataLoader")
    check_a_mix_takes_one_source_a_step()
    check_a_prepared_loader_can_be_copied()


def check_buckets_and_streams_are_sharded_once():
    for kind in (stoker.DataLoader, Stock):
        buckets = kind(Numbers(23), batch_sampler=stoker.Buckets([5, 5, 9] * 7 + [2, 2], 20))
        same(
            sorted(flat(flat(of_all_ranks(plain(list(accelerator().prepare(buckets))))))),
            [*range(23)],
        )
        for mode in ({}, {"dispatch_batches": False}):
            stream = kind(stoker.Stream([range(8), range(8, 16)], iter), 2, num_workers=1)
            batches = plain(list(accelerator(**mode).prepare(stream)))
            same(sorted(flat(flat(of_all_ranks(batches)))), list(range(16)))


if __name__ == "__main__":
    run_checks(globals(), ranks=2)
