"""Small transformers detectors with random weights."""

import torch
import transformers

LABELS = {0: "N/A", 1: "cat", 2: "dog", 3: "bird"}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "num_queries": 20}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
HYBRID_ENCODER = {**ENCODER, "encoder_hidden_dim": 32, "decoder_in_channels": [32, 32, 32]}
SHORT_SIDE = {"shortest_edge": 96, "longest_edge": 160}
SQUARE = {"height": 128, "width": 128}


def create_config(model_type):
    def create_resnet(*stages):
        return transformers.ResNetConfig(**RESNET, out_indices=list(stages))

    match model_type:
        case "yolos":
            options = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
            options |= {"image_size": [96, 160], "num_detection_tokens": 20}
        case "rt_detr" | "rt_detr_v2" | "d_fine" | "deimv2":
            options = {**DECODER, **HYBRID_ENCODER, "encoder_in_channels": [16, 24, 32]}
            options["backbone_config"] = create_resnet(2, 3, 4)
        case "rf_detr" | "lw_detr":
            backbone_config = transformers.AutoConfig.for_model(model_type).backbone_config
            backbone_options = {"hidden_size": 24, "num_attention_heads": 2, "patch_size": 8, "image_size": 128}
            backbone_config.update(backbone_options)
            options = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 32, "num_queries": 20, "group_detr": 1}
            options["backbone_config"] = backbone_config
            if model_type == "lw_detr":
                options["projector_scale_factors"] = [1.0]
        case "dab-detr":
            options = {**DECODER, **ENCODER, "hidden_size": 32, "backbone_config": create_resnet(4)}
        case _:
            options = {**DECODER, **ENCODER, "backbone_config": create_resnet(2, 3, 4)}
    return transformers.AutoConfig.for_model(model_type, id2label=LABELS, **options)


def create_processor(model_type, **options):
    processor_class, size = {
        "detr": (transformers.DetrImageProcessor, SHORT_SIDE),
        "table-transformer": (transformers.DetrImageProcessor, SHORT_SIDE),
        "conditional_detr": (transformers.ConditionalDetrImageProcessor, SHORT_SIDE),
        "dab-detr": (transformers.ConditionalDetrImageProcessor, SHORT_SIDE),
        "deformable_detr": (transformers.DeformableDetrImageProcessor, SHORT_SIDE),
        "lw_detr": (transformers.DeformableDetrImageProcessor, SQUARE),
        "rf_detr": (transformers.RfDetrImageProcessor, SQUARE),
        "yolos": (transformers.YolosImageProcessor, SHORT_SIDE),
    }.get(model_type, (transformers.RTDetrImageProcessor, SQUARE))
    return processor_class(**{"size": size, **options})


def write_transformers_detector(directory, model_type, **processor_options):
    """Save a detector whose outputs depend on the image, which those of a newly initialized one hardly do."""
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(create_config(model_type))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, parameter[0].numel() ** -0.5)
    model.save_pretrained(directory)
    create_processor(model_type, **processor_options).save_pretrained(directory)
    return directory
