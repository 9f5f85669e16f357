"""Whether persistent workers can serve another epoch of a dataset that may have changed."""

from stoker._checkpoint.cursor import Cursor
from stoker._checkpoint.position import Position
from stoker._engine.loader_state import LoaderState
from stoker._guards.dataset_changes import ChangeWatch, unseen_text
from stoker._protocol.messages import WorkerSpec
from stoker._rng.seeds import mix

_REPAIRS_ARE_OFF = "persistent workers keep the copy that they started with"
_KEEPS_PLACE = "new workers would lose the state that this stream keeps in the persistent ones"


def needs_new_workers(watch: ChangeWatch, spec: WorkerSpec, loader_state: LoaderState) -> bool:
    """Whether the workers must be replaced. If not, `watch.changes` has what to tell them."""
    watch.look(spec.roots())
    found = watch.differences
    if spec.repairs and not all(one.is_stokers or one.may_be_cache for one in found):
        loader_state.notices.repairs.add("the dataset changed while workers persisted")
    if not spec.repairs:
        carried, reason = (
            [one for one in found if one.is_epoch and one.is_stokers],
            _REPAIRS_ARE_OFF,
        )
    # A `worker_init_fn` may have built on the old values, as when it shards a list of files.
    elif spec.is_stream and not spec.has_users_init() and all(one.is_simple for one in found):
        carried, reason = found, ""
    elif all(one.is_epoch for one in found) or loader_state.guards.stream_keeps_state:
        carried, reason = [one for one in found if one.is_epoch], _KEEPS_PLACE
    else:
        return True
    watch.carry(carried)
    watch.differences, paths = [], {one.path for one in carried}
    for one in found:
        if one.path not in paths and not one.may_be_cache:
            loader_state.notices.once("changes", unseen_text(one.new.shown, reason))
    return False


def for_new_workers(served: Position, workers: int) -> Position:
    """The position for new workers to follow, with a seed that takes no draw from the script."""
    position = served.frozen()
    position.base_seed = mix(served.base_seed, served.round) >> 1
    position.cursors = [Cursor()] * workers
    return position
