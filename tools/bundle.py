"""Turn a complete run into a bundled model. docs/models.md has the commands."""

import argparse
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import TensorProto, numpy_helper

import boxwright
from boxwright.artifacts.bundled import MODELS_DIRECTORY, resolve_model_path
from boxwright.artifacts.model_file import CARD_MEMBER, MODEL_FILE, ModelArchive, get_graph_member_name, write_model
from boxwright.inference.loading import read_model
from boxwright.models.checkpoint import WEIGHTS_FILE, load_checkpoint, restore_network, save_checkpoint

TERMS = "Weights under Apache-2.0, like those of the backbone. The images keep their Flickr terms."


def round_graph_to_float16(content):
    """Round a graph's matrices to float16 precision. They keep their type, and deflate to about half their size."""
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1 and not tensor.external_data:
            rounded = numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(rounded, tensor.name))
    return model.SerializeToString()


def save_float16_weights(source_path, output_path, card):
    network = restore_network(load_checkpoint(source_path))
    for parameter in network.parameters():
        if parameter.ndim > 1:  # Normalization statistics can underflow in float16.
            parameter.data = parameter.data.half()
    save_checkpoint(output_path, card, network)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the bundled model's name")
    parser.add_argument("run", type=Path)
    parser.add_argument("data", help="the dataset to evaluate the result on")
    parser.add_argument("--credit", required=True, help="the training data, and who labeled it")
    parser.add_argument("--command", required=True, help="the command that made the run")
    parser.add_argument("--size", type=int, help="the input size for prediction, if not that of training")
    parser.add_argument(
        "--hashes-of", help="a model whose image hashes replace the run's, if the run's images are private copies"
    )
    arguments = parser.parse_args()

    model = read_model(arguments.run / MODEL_FILE)
    graphs = dict(model.graphs)
    for graph in model.card.graphs[:-1]:  # The last graph decodes the boxes, and its constants must stay exact.
        member_name = get_graph_member_name(graph.name)
        graphs[member_name] = round_graph_to_float16(graphs[member_name])
    card = replace(model.card, views=replace(model.card.views, size=arguments.size or model.card.views.size))
    if arguments.hashes_of:
        card = replace(card, exposure=read_model(resolve_model_path(arguments.hashes_of)).card.exposure)

    output_directory = MODELS_DIRECTORY / arguments.name
    write_model(output_directory / MODEL_FILE, ModelArchive(card, graphs))
    metrics = dict(boxwright.evaluate(arguments.data, output_directory))
    metrics.pop("model", None)
    about = {"data": arguments.credit, "terms": TERMS, "command": arguments.command, "scores": metrics}
    card = replace(card, about=card.about | about)
    # `predict` opens a convolutional network's int8 graph, which loads faster uncompressed.
    compressed = {CARD_MEMBER, *graphs} - {get_graph_member_name("network", "int8")}
    write_model(output_directory / MODEL_FILE, ModelArchive(card, graphs), compressed=compressed)
    save_float16_weights(arguments.run / WEIGHTS_FILE, output_directory / WEIGHTS_FILE, card)

    print({key: round(metrics[key], 4) for key in ("AP", "AP50", "voc_11_point")})
    print({path.name: f"{path.stat().st_size / 1e6:.2f} MB" for path in output_directory.iterdir()})


if __name__ == "__main__":
    main()
