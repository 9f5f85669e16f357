"""The loader's own tests, from the `test_loader_*` files, with the workers on Ray."""

import importlib
import types

import pytest

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]


TWO = {"workers": [2]}
# Left out: what is about forks, /dev/shm or splitting a batch, and most of what costs a new actor.
SELECTION = {
    "fetching": {
        "getitems_gets_the_index_batch_as_the_sampler_made_it": TWO,
        "samples_are_fetched_in_index_order": {},
        "keys_of_any_type_in_batches_of_any_size": {},
        "without_batching_each_sampler_item_is_one_key": TWO,
        "torchs_own_wrappers_give_stocks_batches": TWO,
        "a_reused_buffer_gives_right_rows_under_the_default_collate": {},
    },
    "order": {
        "shuffled_epochs_equal_stocks": {},
        "an_endless_sampler": TWO,
        "thousands_of_tiny_batches_stay_in_order": {},
        "an_epoch_without_batches": TWO,
    },
    "collation": {
        "random_layouts": {"seed": [0, 1]},
        "entries_of_the_collate_map_are_honoured": TWO,
        "whatever_a_custom_collate_returns_arrives": {},
        "a_view_travels_without_its_base": {},
        "batches_that_grow_and_shrink": {},
    },
    "errors": {
        "type_traceback_worker_and_index": {},
        "an_error_among_tiny_batches_costs_only_its_own": {},
        "errors_that_are_hard_to_send": {},
        "errors_in_worker_init_fn_and_iter_surface_from_next": {},
        "an_unpicklable_sample_is_an_error_not_a_hang": {},
        "an_unpicklable_key_is_an_error_not_a_hang": {},
        "the_next_epoch_works_after_an_error": {},
    },
    "skipping": {
        "a_corrupt_sample_is_reported_and_its_batch_is_shorter": {},
        "an_emptied_batch_gets_a_reported_substitute": TWO | {"width": [4], "emptied": [3]},
        "too_many_failures_raise": TWO,
    },
    "seeding": {
        "draws_do_not_depend_on_worker_count_or_start_method": {},
        "seeds_from_worker_init_fn_stay_in_force": {},
        "streams_are_seeded_exactly_as_stock_seeds_them": {},
    },
    "streams": {
        "delivery_is_round_robin_and_each_worker_may_end_short": {},
        "an_endless_stream_starts_again_each_epoch": {},
        "an_error_inside_a_stream_ends_only_that_workers_share": {},
    },
    "workers": {
        "batch_k_runs_on_worker_k_mod_w_in_every_epoch": {},
        "persistent_workers_keep_their_dataset_until_it_changes": {},
        "other_workers_see_the_dataset_as_the_trainer_has_it_now": {},
        "a_change_after_iter_does_not_reach_the_running_epoch": {},
        "workers_follow_the_trainers_environment_and_folder": {},
        "native_thread_pools_do_not_oversubscribe": {},
    },
    "sending": {
        "lambdas_closures_and_local_classes": {},
        "what_cannot_be_sent_is_named_by_its_path_with_the_fix": {},
        "a_dataset_that_fails_to_unpickle_is_an_error_not_a_hang": {},
        "the_dataset_is_pickled_once_an_epoch": {},
        "a_memory_map_is_not_copied": {},
        "a_large_dataset": {},
    },
    "ownership": {
        "kept_batches_outlive_epochs_and_the_loader": {},
        "keeping_one_field_does_not_keep_the_others": {},
        "a_batch_is_an_ordinary_writable_tensor": {},
    },
    "budget": {
        "batches_in_flight_stay_inside_the_budget": {"kind": ["whole", "stream"]},
        "a_budget_below_one_batch_warns_and_runs_one_batch_at_a_time": {},
    },
    "iterators": {
        "workers_start_in_iter": {},
        "two_live_iterators_are_independent": {},
        "a_persistent_iterator_is_rewound_and_drops_batches_in_flight": {"width": [4, 50_000]},
        "close_can_be_repeated_and_the_loader_used_again": {},
        "a_used_loader_can_be_copied": {},
        "an_iterator_survives_the_thread_that_started_it": {},
    },
    "guards": {"a_cloned_generator_is_named_once": {}, "an_unsharded_stream_warns_once": {}},
    "waiting": {
        "a_timeout_names_the_sample_and_line_and_loses_nothing": {},
        "a_stall_in_c_code_is_reported_with_its_stack": {},
        "out_of_order_delivery_loses_nothing": {},
    },
    "deaths": {
        "a_death_changes_nothing_but_the_log": {"width": [50_000]},
        "a_stream_goes_on_after_a_death_or_fails_clearly": {},
    },
    "threads": {"threads_are_used_when_batches_are_smaller": {"batch_size": [None]}},
}


def adopt(module, name, parameters):
    """Run a test here too, without the local settings of `load`."""
    test = getattr(module, f"test_{name}")
    copy = types.FunctionType(test.__code__, test.__globals__, test.__name__, test.__defaults__)
    marks = [*getattr(test, "pytestmark", [])]
    if hasattr(module, "pytestmark"):
        marks.append(module.pytestmark.mark)
    replaced = ("load", *parameters)
    copy.pytestmark = [m for m in marks if m.name != "parametrize" or m.args[0] not in replaced]
    copy.pytestmark += [pytest.mark.parametrize(*item).mark for item in parameters.items()]
    globals()[test.__name__] = copy


for _topic, _tests in SELECTION.items():
    for _name, _parameters in _tests.items():
        adopt(importlib.import_module(f"test_loader_{_topic}"), _name, _parameters)
