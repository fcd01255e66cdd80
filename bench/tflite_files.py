"""Export TFLite files as TensorFlow writes them, and compare `full` with LiteRT on each.

python -m bench.tflite_files rps-test rps-train --tensorflow tf/bin/python

`--tensorflow` is a Python with TensorFlow. It trains a small Keras network on the first directory,
and converts it at each precision. The comparison uses the second directory.
"""

import subprocess
from pathlib import Path

import click
import numpy as np
from ai_edge_litert.interpreter import Interpreter

import edgeexit
from bench.support.cli import run_export
from bench.support.results import save_result
from edgeexit.data.datasets import scan_classes
from edgeexit.data.images import read_image
from edgeexit.runtime.preprocess import resize_image

_SIDE = 64
_PRECISIONS = ("float32", "float16", "dynamic", "int8")
_TRAINING_SCRIPT = f"""
import sys, keras, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(0)
data = keras.utils.image_dataset_from_directory(sys.argv[1], image_size=({_SIDE}, {_SIDE})).cache()
x = image = keras.Input(({_SIDE}, {_SIDE}, 3))
x = layers.Rescaling(1 / 127.5, -1)(x)
for filters in (8, 16, 32):
    x = layers.Conv2D(filters, 3, 2, "same")(x)
    x = layers.ReLU()(layers.BatchNormalization(momentum=0.8)(x))
    x = layers.Add()([x, layers.SeparableConv2D(filters, 3, padding="same", activation="relu")(x)])
x = layers.Dense(int(sys.argv[2]), "softmax")(layers.GlobalAveragePooling2D()(x))
model = keras.Model(image, x)
model.compile(keras.optimizers.Adam(5e-3), "sparse_categorical_crossentropy")
model.fit(data, epochs=12, verbose=0)
for precision in {_PRECISIONS}:
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if precision != "float32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if precision == "int8":
        converter.representative_dataset = lambda: ([x[None]] for x, _ in data.unbatch().take(100))
        converter.inference_input_type = tf.uint8
    open(precision + ".tflite", "wb").write(converter.convert())
"""


def compare_with_litert(source: Path, bundle: Path, files: list[Path]) -> dict[str, object]:
    model, interpreter = edgeexit.load(bundle), Interpreter(str(source))
    interpreter.allocate_tensors()
    [model_input], [output] = interpreter.get_input_details(), interpreter.get_output_details()
    actual_rows, expected_rows = [], []
    for image in map(read_image, files):
        pixels = resize_image(image, _SIDE, _SIDE)[None, ..., ::-1]
        interpreter.set_tensor(model_input["index"], pixels.astype(model_input["dtype"]))
        interpreter.invoke()
        expected_rows.append(interpreter.get_tensor(output["index"])[0])
        top = dict(model.predict(image, "full").top)
        actual_rows.append([top.get(label, 0) for label in model.labels])
    actual, expected = np.array(actual_rows), np.array(expected_rows)
    differences = np.abs(actual - expected).max(axis=1)
    return {
        "exits": model.manifest.source["exits"],
        "images": len(files),
        "agreement": float(np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))),
        "mean difference": float(differences.mean()),
        "largest difference": float(differences.max()),
    }


@click.command(help=__doc__)
@click.argument("training_directory", type=Path)
@click.argument("test_directory", type=Path)
@click.option("--tensorflow", type=Path, required=True)
@click.option(
    "--work", type=Path, default="work/tflite_files", help="Directory for generated files."
)
def main(training_directory: Path, test_directory: Path, tensorflow: Path, work: Path) -> None:
    classes = scan_classes(test_directory).files
    work.mkdir(parents=True, exist_ok=True)
    script = ["-c", _TRAINING_SCRIPT, str(training_directory.absolute()), str(len(classes))]
    subprocess.run([tensorflow.absolute(), *script], cwd=work, check=True)
    files = [file for class_files in classes.values() for file in class_files]
    options = ("--data", training_directory, "--preprocess", "raw", "--precision", "fp32")
    sources = {precision: work / f"{precision}.tflite" for precision in _PRECISIONS}
    save_result(
        "tflite_files",
        {
            precision: compare_with_litert(source, run_export(source, *options), files)
            for precision, source in sources.items()
        },
    )


if __name__ == "__main__":
    main()
