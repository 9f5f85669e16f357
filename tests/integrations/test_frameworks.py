from integration_kit import STOKER_RUN, tests_of

test_lightning = tests_of("lightning_alone.py", "lightning")
test_lightning_ddp = tests_of("lightning_ranks.py", "lightning")
test_accelerate = tests_of("accelerate_ranks.py", "accelerate", "torchdata")
test_unchanged_libraries = tests_of(
    "libraries.py",
    *("accelerate", "datasets", "timm", "torchdata", "transformers", "webdataset"),
    launcher=STOKER_RUN,
)
