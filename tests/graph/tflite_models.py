"""Small TFLite files, written with the flatbuffer schema as TensorFlow's converter writes them."""

import copy
import io
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from edgeexit.engines.tflite import pack_model

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
NONE, RELU, RELU6 = 0, 1, 3


def create_options(name, **fields):
    options = getattr(schema, f"{name}OptionsT")()
    for field, value in fields.items():
        assert hasattr(options, field), field
        setattr(options, field, value)
    return options


class TfliteModel:
    """A float model under construction. Tensors are indices, and the input is tensor 0."""

    def __init__(self, input_shape, dtype=np.float32):
        self.model, self.subgraph = schema.ModelT(), schema.SubGraphT()
        self.model.version, self.model.subgraphs = 3, [self.subgraph]
        self.model.operatorCodes, self.model.buffers = [], [schema.BufferT()]
        self.subgraph.tensors, self.subgraph.operators = [], []
        self.constants, self.rng = {}, np.random.default_rng(0)
        self.subgraph.inputs = [self.add_tensor(input_shape, dtype)]

    def add_tensor(self, shape, dtype=np.float32):
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"tensor_{len(self.subgraph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())
        self.subgraph.tensors.append(tensor)
        return len(self.subgraph.tensors) - 1

    def set_constant(self, index, array):
        tensor, buffer = self.subgraph.tensors[index], schema.BufferT()
        tensor.type = getattr(schema.TensorType, array.dtype.name.upper())
        tensor.buffer, buffer.data = len(self.model.buffers), np.frombuffer(array.tobytes(), "u1")
        self.model.buffers.append(buffer)
        self.constants[index] = array

    def add_operator(self, name, *inputs, options=None, output_count=1, dtype=np.float32):
        """An int is a tensor, and anything else a constant. LiteRT infers the outputs' shapes."""
        code, operator = schema.OperatorCodeT(), schema.OperatorT()
        code.builtinCode = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        operator.opcodeIndex, operator.inputs = len(self.model.operatorCodes), []
        for operand in inputs:
            if not isinstance(operand, int):
                array = np.asarray(operand)
                dtypes = {"float64": np.float32, "int64": np.int32}
                array = array.astype(dtypes.get(array.dtype.name, array.dtype))
                self.set_constant(operand := self.add_tensor(array.shape), array)
            operator.inputs.append(operand)
        operator.outputs = [self.add_tensor([], dtype) for _ in range(output_count)]
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.model.operatorCodes.append(code)
        self.subgraph.operators.append(operator)
        self.subgraph.outputs = list(operator.outputs)
        return operator.outputs[0] if output_count == 1 else operator.outputs

    def add_convolution(
        self,
        x,
        weights,
        stride=1,
        padding=SAME,
        activation=NONE,
        dilation=1,
        depthwise=False,
        bias=0.1,
    ):
        """`weights` is an array, or the shape of random ones. `bias` is its standard deviation."""
        if isinstance(weights, tuple):
            fan_in = np.prod(weights[1:3] if depthwise else weights[1:])
            weights = self.rng.normal(0, fan_in**-0.5, weights)
        options = create_options(
            "DepthwiseConv2D" if depthwise else "Conv2D",
            padding=padding,
            strideH=stride,
            strideW=stride,
            dilationHFactor=dilation,
            dilationWFactor=dilation,
            fusedActivationFunction=activation,
        )
        if depthwise:
            options.depthMultiplier = 1
        biases = self.rng.normal(0, bias, weights.shape[3 if depthwise else 0])
        name = "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D"
        return self.add_operator(name, x, weights, biases, options=options)

    def add_dense(self, x, weights, activation=NONE, has_bias=True, keep_rank=False):
        if isinstance(weights, tuple):
            weights = self.rng.normal(0, weights[1] ** -0.5, weights)
        options = create_options(
            "FullyConnected", fusedActivationFunction=activation, keepNumDims=keep_rank
        )
        bias = self.rng.normal(0, 0.1, len(weights)) if has_bias else -1
        return self.add_operator("FULLY_CONNECTED", x, weights, bias, options=options)

    def add_pooling(self, name, x, window, stride, padding=VALID):
        options = create_options("Pool2D", padding=padding, strideH=stride, strideW=stride)
        options.filterHeight, options.filterWidth = window
        return self.add_operator(name, x, options=options)

    def add_mean(self, x, keep_rank=False):
        return self.add_operator(
            "MEAN", x, [1, 2], options=create_options("Reducer", keepDims=keep_rank)
        )

    def add_softmax(self, x, beta=1.0):
        return self.add_operator("SOFTMAX", x, options=create_options("Softmax", beta=beta))

    def set_quantization(self, index, dtype, scales, zero_point, axis=0):
        tensor, parameters = self.subgraph.tensors[index], schema.QuantizationParametersT()
        parameters.scale = np.ravel(scales).tolist()
        parameters.zeroPoint = [int(zero_point)] * len(parameters.scale)
        parameters.quantizedDimension = axis
        tensor.quantization = parameters
        tensor.type = getattr(schema.TensorType, np.dtype(dtype).name.upper())

    def list_operators(self, *names):
        codes = {getattr(schema.BuiltinOperator, name) for name in names}
        return [
            o
            for o in self.subgraph.operators
            if self.model.operatorCodes[o.opcodeIndex].builtinCode in codes
        ]

    def add_metadata(self, mean, std, labels_name):
        """Add a normalization and a label file, with the fields of metadata_schema.fbs."""
        builder = flatbuffers.Builder()

        def add_table(offsets, byte_fields=()):
            builder.StartObject(10)
            for field, offset in offsets.items():
                builder.PrependUOffsetTRelativeSlot(field, offset, 0)
            for field, value in byte_fields:
                builder.PrependUint8Slot(field, value, 0)
            return builder.EndObject()

        def add_vector(*tables):
            builder.StartVector(4, len(tables), 4)
            for table in reversed(tables):
                builder.PrependUOffsetTRelative(table)
            return builder.EndVector()

        mean, std = (builder.CreateNumpyVector(np.float32(values)) for values in (mean, std))
        unit = add_table({1: add_table({0: mean, 1: std})}, [(0, 1)])
        inputs = add_vector(add_table({4: add_vector(unit)}))
        description = add_table({0: builder.CreateString("README")}, [(2, 1)])
        labels = add_table({0: builder.CreateString(labels_name)}, [(2, 2)])
        outputs = add_vector(add_table({6: add_vector(description, labels)}))
        builder.Finish(add_table({3: add_vector(add_table({2: inputs, 3: outputs}))}), b"M001")
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer = "TFLITE_METADATA", len(self.model.buffers)
        buffer.data = np.frombuffer(builder.Output(), np.uint8)
        self.model.metadata = [entry]
        self.model.buffers.append(buffer)

    def to_bytes(self, files=None):
        stream = io.BytesIO(pack_model(self.model))
        if files:
            with zipfile.ZipFile(stream, "a") as archive:
                for name, text in files.items():
                    archive.writestr(name, text)
        return stream.getvalue()


def run_litert(content, stored_input):
    """Return an interpreter, with every tensor readable, that has run on `stored_input`."""
    interpreter = Interpreter(
        model_content=content,
        experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
        experimental_preserve_all_tensors=True,
    )
    index = interpreter.get_input_details()[0]["index"]
    interpreter.resize_tensor_input(index, stored_input.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(index, stored_input)
    interpreter.invoke()
    return interpreter


def predict_with_litert(content, values):
    """Return the first output for real input `values`, dequantized, as a user would compute it."""
    interpreter = Interpreter(model_content=content)
    details, output = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    scale, zero_point = details["quantization"]
    if scale:
        type_info = np.iinfo(details["dtype"])
        values = np.clip(np.rint(values / scale + zero_point), type_info.min, type_info.max)
    stored = run_litert(content, values.astype(details["dtype"])).get_tensor(output["index"])
    scale, zero_point = output["quantization"]
    return (stored.astype(np.float32) - zero_point) * (scale or 1)


_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_SCALE_PRESERVING = ("AVERAGE_POOL_2D", "MAX_POOL_2D", "PAD", "RESHAPE", "SQUEEZE", "TRANSPOSE")


def convert_weights_to_float16(source):
    model = copy.deepcopy(source)
    outputs, layers = model.subgraph.outputs, list(model.subgraph.operators)
    for operator in model.list_operators(*_LAYERS):
        weights = model.constants[operator.inputs[1]]
        operator.inputs[1] = model.add_operator("DEQUANTIZE", weights.astype(np.float16))
    model.subgraph.operators = model.subgraph.operators[len(layers) :] + layers
    model.subgraph.outputs = outputs
    return model


def _quantize_weights(model, operator, dtype, per_channel):
    index = operator.inputs[1]
    weights = model.constants[index]
    axis = 3 if operator in model.list_operators("DEPTHWISE_CONV_2D") else 0
    others = tuple(other for other in range(weights.ndim) if other != axis or not per_channel)
    scales, zero_point = np.abs(weights).max(axis=others, keepdims=True) / 127, 0
    if dtype == np.uint8:
        scales = np.ptp(np.append(weights, np.zeros(1))) / 255
        zero_point = round(-min(weights.min(), 0) / scales)
    model.set_constant(index, np.rint(weights / scales + zero_point).clip(-127, 255).astype(dtype))
    model.set_quantization(index, dtype, scales, zero_point, axis * per_channel)
    return np.ravel(scales)


def quantize_weights_only(source):
    """Return a copy with dynamic-range quantization."""
    model = copy.deepcopy(source)
    for operator in model.list_operators(*_LAYERS):
        _quantize_weights(model, operator, np.int8, per_channel=True)
    return model


def quantize_tflite_model(source, samples, dtype=np.int8, interface=None):
    """Return a copy in int8 with per-channel weights, or in the older uint8.

    `interface` is another type for the input and the output, as `inference_input_type` sets it.
    """
    model, offset = copy.deepcopy(source), np.iinfo(dtype).min
    runs = [run_litert(source.to_bytes(), sample.astype(np.float32)) for sample in samples]
    tensors, layers = model.subgraph.tensors, model.list_operators(*_LAYERS)
    parameters = {index for operator in layers for index in operator.inputs[1:]}
    for index, tensor in enumerate(tensors):
        if tensor.type == schema.TensorType.FLOAT32 and index not in parameters:
            values = np.append([run.get_tensor(index) for run in runs], np.zeros(1))
            scale = np.ptp(values) / 255
            zero_point = round(-values.min() / scale) + offset
            model.set_quantization(index, dtype, scale, zero_point)
            if index in model.constants:
                stored = np.rint(model.constants[index] / scale + zero_point)
                model.set_constant(index, np.asarray(stored.clip(offset, offset + 255), dtype))
    for operator in model.list_operators("SOFTMAX", "LOGISTIC"):
        model.set_quantization(operator.outputs[0], dtype, 1 / 256, offset)
    for operator in model.list_operators(*_SCALE_PRESERVING):
        tensors[operator.outputs[0]].quantization = tensors[operator.inputs[0]].quantization
    for operator in layers:
        scales = _quantize_weights(model, operator, dtype, per_channel=dtype == np.int8)
        scales = scales * tensors[operator.inputs[0]].quantization.scale[0]
        if (bias := operator.inputs[2]) >= 0:
            model.set_constant(bias, np.rint(model.constants[bias] / scales).astype(np.int32))
            model.set_quantization(bias, np.int32, scales, 0)
    if interface:
        inner_output, outer_input = model.subgraph.outputs[0], model.add_tensor(tensors[0].shape)
        model.add_operator("QUANTIZE", outer_input)
        model.subgraph.operators[-1].outputs, model.subgraph.inputs = [0], [outer_input]
        model.subgraph.operators.insert(0, model.subgraph.operators.pop())
        outer_output = model.add_operator(
            "QUANTIZE" if interface == np.uint8 else "DEQUANTIZE", inner_output
        )
        for outer, inner in ((outer_input, 0), (outer_output, inner_output)):
            if interface == np.uint8:
                stated = tensors[inner].quantization
                model.set_quantization(outer, np.uint8, stated.scale, stated.zeroPoint[0] - offset)
    return model


def build_color_classifier(size=32):
    """An inverted-residual network for RGB from -1 to 1, whose classes are blue, green and red."""
    model = TfliteModel([1, size, size, 3])

    def create_weights(shape, identity):
        weights = model.rng.normal(0, 0.02, shape)
        weights[:, shape[1] // 2, shape[2] // 2] += identity
        return weights

    x = model.add_operator("PAD", 0, [[0, 0], [0, 1], [0, 1], [0, 0]])
    stem = create_weights((8, 3, 3, 3), np.tile(np.eye(3), (3, 1))[:8])
    x = model.add_convolution(x, stem, stride=2, padding=VALID, activation=RELU6, bias=0.01)
    for _ in range(2):
        y = model.add_convolution(
            x, create_weights((1, 3, 3, 8), 1), activation=RELU6, depthwise=True, bias=0.01
        )
        y = model.add_convolution(y, create_weights((8, 1, 1, 8), np.eye(8) / 4), bias=0.01)
        x = model.add_operator("ADD", x, y, options=create_options("Add"))
    model.add_softmax(model.add_dense(model.add_mean(x), 6 * np.eye(3, 8)[::-1]))
    return model
