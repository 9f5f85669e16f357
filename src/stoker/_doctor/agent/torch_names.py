"""The private names of torch that the agent wraps."""

from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, pin_memory

STOCK_FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
STOCK_SAMPLING = (dataloader._BaseDataLoaderIter, "_next_index")
STOCK_PINNING = (pin_memory, "pin_memory")
