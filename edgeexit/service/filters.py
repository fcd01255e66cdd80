"""Label filters: the `labels` that select the states of an MQTT sensor or an action."""

from collections.abc import Iterator

from edgeexit.errors import EdgeExitError, suggest_names
from edgeexit.names import get_name_key
from edgeexit.service.events import EMPTY, IGNORED, UNAVAILABLE, UNKNOWN
from edgeexit.service.models.loading import ActiveConfig
from edgeexit.service.status import RegionStatus
from edgeexit.storage.records import Event

SENSOR_OUTCOMES: tuple[str, ...] = (UNKNOWN.outcome, EMPTY.outcome, IGNORED.outcome)
ACTION_OUTCOMES = (UNKNOWN.outcome, UNAVAILABLE.outcome)


def get_state_key(state: Event | RegionStatus) -> str:
    return get_name_key(state.label or state.outcome)


def resolve_state_keys(
    name: str, active_config: ActiveConfig, outcomes: tuple[str, ...]
) -> set[str]:
    """Return the state keys that `name` matches. It is a label, a group or one of `outcomes`."""
    manifest = active_config.loaded_model.model.manifest
    groups = manifest.groups | active_config.config.groups
    valid_names = [*manifest.labels, *groups, *outcomes]
    if get_name_key(name) not in map(get_name_key, valid_names):
        raise EdgeExitError(f"The model has no label '{name}'. {suggest_names(name, valid_names)}")
    keys = {get_name_key(name)}
    # A group may contain the groups that were defined before it.
    for group, members in reversed(groups.items()):
        if get_name_key(group) in keys:
            keys.update(map(get_name_key, members))
    return keys


def find_filter_errors(active_config: ActiveConfig) -> Iterator[str]:
    """Yield a message for each filter label that the model lacks.

    These are warnings, because a later model may have the label.
    """
    config = active_config.config
    filters = [("mqtt", config.mqtt.labels if config.mqtt else (), SENSOR_OUTCOMES)]
    filters += [("on_event", action.labels, ACTION_OUTCOMES) for action in config.on_event]
    for table, names, outcomes in filters:
        for name in names:
            try:
                resolve_state_keys(name, active_config, outcomes)
            except EdgeExitError as error:
                yield f"`{table}.labels`: {error}"
