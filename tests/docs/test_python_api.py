"""The public Python names keep their parameters and fields, and the reference names them."""

import inspect
import re
from pkgutil import resolve_name

import pytest

from tests.docs.examples import ROOT

# Callers depend on these names, and on the order of those before "*". Add to them only.
PARAMETERS = {
    "edgeexit:load": "model threads engine",
    "edgeexit:Goal": "* max_loss budget_ms stop_rule unknown_percent only recall_loss "
    "answer_groups groups",
    "edgeexit:Answer": "* outcome label top confidence exit ms",
    "edgeexit:Plan": "* goal thresholds expected caution",
    "edgeexit:Model.predict": "picture mode * only deadline_ms",
    "edgeexit:Model.predict_many": "pictures mode * only deadline_ms",
    "edgeexit:Model.refine": "picture * only",
    "edgeexit:Model.plan": "mode only",
    "edgeexit:Model.ladder": "best cheapest",
    "edgeexit:Model.retime": "",
    "edgeexit:Model.set_timings": "timings",
    "edgeexit:Model.with_threads": "threads",
    "edgeexit.camera:open_source": "settings",
    "edgeexit.camera:FrameSource.read": "timeout",
    "edgeexit.camera:MotionGate": "settings",
    "edgeexit.camera:MotionGate.check": "picture time",
    "edgeexit.camera:SubjectFinder": "settings",
    "edgeexit.camera:SubjectFinder.find": "picture time",
    "edgeexit.camera:Box": "left top width height",
    "edgeexit.camera:Box.cut": "picture",
    "edgeexit.config.camera:CameraSettings": "* source",
    "edgeexit.config.camera:MotionSettings": "* gate",
    "edgeexit.service.daemon:serve": "path observers",
    "edgeexit.service.loop:Service": "path observers",
    "edgeexit.service.loop:Service.run": "",
    "edgeexit.service.loop:Service.status": "",
    "edgeexit.service.loop:Service.switch_mode": "name",
    "edgeexit.service.observer:Observer.on_config": "config",
    "edgeexit.service.observer:Observer.on_model": "model",
    "edgeexit.service.observer:Observer.on_reload": "finished",
    "edgeexit.service.observer:Observer.on_tick": "",
    "edgeexit.service.observer:Observer.on_status": "status",
    "edgeexit.service.observer:Observer.on_frame": "result",
    "edgeexit.service.observer:Observer.on_state": "region state",
    "edgeexit.service.observer:Observer.on_event": "event",
    "edgeexit.service.observer:Observer.on_interval": "interval",
    "edgeexit.service.observer:Observer.on_stop": "restarting",
    "edgeexit.training:train": "data output recipe precision * checkpoints target",
    "edgeexit.training:default_recipe": "backbone quick",
    "edgeexit.training:adjust": "recipe * size epochs width exits exit_weights regime coarse "
    "wanted",
    "edgeexit.training:Recipe": "* backbone passes width pretrained start frozen cached_views "
    "cached_gb frozen_stride feature_loss familiar_directions",
    "edgeexit.training:Schedule": "* channels learning_rate head_learning_rate weight_decay "
    "label_smoothing batch_size fewest_steps class_size_power augmentation seed",
    "edgeexit.training:Augmentation": "* mirror smallest_crop degrees shift light dusk infrared",
    "edgeexit.training:Pass": "size epochs exits backbone optional framings",
    "edgeexit.training:Framing": "size crop",
    "edgeexit.training:Exit": "after head codewords regions hierarchical weight coarse wanted",
    "edgeexit.training:TrainingSet": "labels training validation groups credit",
    "edgeexit.training:Examples": "images targets",
    "edgeexit.training:fit_module": "build data schedule size epochs weights checkpoints",
    "edgeexit.training:export_module": "module takes data output",
    "edgeexit.training:Input": "name width height channels",
    "edgeexit.training:Input.vector": "name length",
    "edgeexit.training:build_backbone": "name size channels pretrained width",
    "edgeexit.training:Normalise": "backbone",
    "edgeexit.training:checkpoints_in": "kept output",
    "edgeexit.training.analysis:analyze": "subject output data * max_images size preprocessing",
    "edgeexit.export.adopt:adopt": "source output data * preprocessing size labels groups "
    "unlabelled branch_at passes first_look keep_all precision target",
    "edgeexit.export.adopt:Preprocessing": "* channel_order mean std crop keep_aspect",
}


@pytest.mark.parametrize("path", PARAMETERS)
def test_public_name_keeps_its_parameters(path):
    positional, _, keywords = PARAMETERS[path].partition("*")
    names = [name for name in inspect.signature(resolve_name(path)).parameters if name != "self"]
    assert names[: len(positional.split())] == positional.split()
    assert set(keywords.split()) <= set(names)


@pytest.mark.parametrize("path", PARAMETERS)
def test_reference_names_public_name_and_its_parameters(path):
    reference = (ROOT / "docs/python.md").read_text("utf-8")
    expected = {re.split("[:.]", path)[-1], *PARAMETERS[path].replace("*", "").split()}
    assert expected <= set(re.findall(r"\w+", reference))
