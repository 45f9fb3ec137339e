"""The built-in components, each as the import path that its short name stands for."""

BACKBONES = {
    "dinov2": "ocd.models.backbones.vit:ViT",
    "dino": "ocd.models.backbones.vit:ViT",
    "dinov3": "ocd.models.backbones.vit:ViT",
    "cnn": "ocd.models.backbones.cnn:SmallCNN",
    "unet": "ocd.models.plain_unet:UNetBackbone",
}
SLOT_MODULES = {
    "slot_attention": "ocd.models.slot_attention:SlotAttention",
    "dinosaur": "ocd.models.dinosaur_slot_attention:DinosaurSlotAttention",
}
DECODERS = {
    "codit": "ocd.models.denoisers.codit:CompositionalDiT",
    "codit_unet": "ocd.models.plain_unet:CompositionalUNet",
    "cross_attention_dit": "ocd.models.denoisers.cross_attention_dit:CrossAttentionDiT",
    "stable_diffusion": "ocd.models.denoisers.unet:UNet",
    "mlp_decoder": "ocd.models.decoders.mlp:MLPDecoder",
    "transformer_decoder": "ocd.models.decoders.transformer:TransformerDecoder",
}
