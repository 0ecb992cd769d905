"""Small runs of five packages from PyPI that are annotated with jaxtyping.

Each is a generator that yields the name of a step before it takes it. The packages are imported only then.
"""

import torch
from torch import rand, randint, randn


def nerfstudio():
    from nerfstudio.cameras.rays import RayBundle
    from nerfstudio.data.scene_box import SceneBox
    from nerfstudio.models.nerfacto import NerfactoModelConfig
    from nerfstudio.models.vanilla_nerf import NeRFModel, VanillaModelConfig

    def rays():
        directions = torch.nn.functional.normalize(randn(16, 3))
        return RayBundle(rand(16, 3), directions, rand(16, 1), camera_indices=randint(1, (16, 1)))

    box = SceneBox(torch.tensor([[-1.0] * 3, [1.0] * 3]))
    small = {"hidden_dim": 8, "log2_hashmap_size": 6, "num_levels": 2, "max_res": 32, "use_linear": False}
    configs = [
        VanillaModelConfig(_target=NeRFModel, num_coarse_samples=4, num_importance_samples=4),
        NerfactoModelConfig(
            implementation="torch",
            appearance_embed_dim=0,  # The annotation of its embedding is wrong.
            log2_hashmap_size=6,
            num_proposal_samples_per_ray=(4, 4),  # Its loss declares one name for all three counts.
            num_nerf_samples_per_ray=4,
            proposal_net_args_list=[small],
        ),
    ]
    for config in configs:
        yield "forward"
        model = config.setup(scene_box=box, num_train_data=1)
        outputs, batch = model(rays()), {"image": rand(16, 3)}
        yield "backward"
        sum(model.get_loss_dict(outputs, batch, model.get_metrics_dict(outputs, batch)).values()).backward()
        yield "generation"
        model.eval()(rays())


def transformer_lens():
    from transformer_lens import HookedTransformer, HookedTransformerConfig

    sizes = {"n_layers": 2, "d_model": 16, "n_ctx": 32, "d_head": 4, "d_vocab": 20, "device": "cpu"}
    rotary = {"positional_embedding_type": "rotary", "n_key_value_heads": 2, "normalization_type": "RMS"}
    for options in ({"act_fn": "gelu"}, {"act_fn": "silu", "gated_mlp": True, **rotary}):
        yield "forward"
        model, tokens = HookedTransformer(HookedTransformerConfig(**sizes, **options)), randint(20, (3, 5))
        loss = model(tokens, return_type="loss")
        yield "backward"
        loss.backward()
        yield "analysis"
        model.run_with_cache(tokens)[1].accumulated_resid()
        model.OV.svd()
        yield "generation"
        model.generate(tokens, max_new_tokens=3, stop_at_eos=False, top_k=4, verbose=False)


def sae_lens():
    import sae_lens
    from sae_lens.saes.sae import TrainStepInput

    for kind, options in {"Standard": {}, "Gated": {}, "JumpReLU": {}, "TopK": {"k": 3}}.items():
        yield "forward"
        config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(d_in=6, d_sae=12, **options)
        model = getattr(sae_lens, f"{kind}TrainingSAE")(config)
        step = TrainStepInput(randn(5, 6), {"l1": 0.1, "l0": 0.1}, torch.zeros(12, dtype=torch.bool), 0)
        loss = model.training_forward_pass(step).loss
        yield "backward"
        loss.backward()
        yield "inference"
        model = getattr(sae_lens, f"{kind}SAE")(getattr(sae_lens, f"{kind}SAEConfig")(6, 12, **options))
        model.decode(model.encode(randn(2, 5, 6)))


def transfusion_pytorch():
    from transfusion_pytorch import Transfusion

    transformer = {"dim": 16, "depth": 2, "dim_head": 8, "heads": 2}
    model = Transfusion(num_text_tokens=9, dim_latent=6, modality_default_shape=(3,), transformer=transformer)
    mixed = [[randint(9, (5,)), randn(4, 6), randint(9, (2,))], [randint(9, (3,)), randn(2, 6)]]
    for batch in (mixed, randint(9, (2, 7)), randn(2, 3, 6)):
        yield "forward"
        loss = model(batch)
        yield "backward"
        loss.backward()
    yield "generation"
    model.generate_text_only(randint(9, (2, 3)), 6)
    model.generate_modality_only(batch_size=2, modality_steps=2)
    model.sample(max_length=6, modality_steps=2)


def alphafold3_pytorch():
    from alphafold3_pytorch import Alphafold3

    widths = ["atom", "atompair", "input_embedder_token", "single", "pairwise", "token", "template_model"]
    depths = ["atom_encoder_depth", "token_transformer_depth", "atom_decoder_depth"]
    model = Alphafold3(
        **{f"dim_{name}": 8 for name in widths},
        sigma_data=16.0,
        dim_atom_inputs=7,
        dim_template_feats=9,
        atoms_per_window=4,
        diffusion_num_augmentations=2,
        num_rollout_steps=2,
        input_embedder_kwargs={"atom_transformer_blocks": 1},
        confidence_head_kwargs={"pairformer_depth": 1},
        template_embedder_kwargs={"pairformer_stack_depth": 1},
        msa_module_kwargs={"depth": 1},
        pairformer_stack={"depth": 1},
        diffusion_module_kwargs=dict.fromkeys(depths, 1),
    )
    batch, tokens, atoms = 2, 6, 12
    inputs = {
        "atom_inputs": randn(batch, atoms, 7),
        "atompair_inputs": randn(batch, atoms, atoms, 5),
        "molecule_ids": randint(32, (batch, tokens)),
        "molecule_atom_lens": torch.full((batch, tokens), 2),
        "additional_molecule_feats": randint(2, (batch, tokens, 5)),
        "additional_msa_feats": randn(batch, 3, tokens, 2),
        "additional_token_feats": randn(batch, tokens, 33),
        "is_molecule_types": randint(2, (batch, tokens, 5)).bool(),
        "is_molecule_mod": randint(2, (batch, tokens, 4)).bool(),
        "msa": randn(batch, 3, tokens, 32),
        "msa_mask": torch.ones(batch, 3, dtype=torch.bool),
        "templates": randn(batch, 2, tokens, tokens, 9),
        "template_mask": torch.ones(batch, 2, dtype=torch.bool),
    }
    firsts = torch.arange(0, atoms, 2).repeat(batch, 1)
    yield "forward"
    loss = model(
        **inputs,
        atom_pos=randn(batch, atoms, 3),
        molecule_atom_indices=firsts,
        distogram_atom_indices=firsts + 1,
        distance_labels=randint(37, (batch, tokens, tokens)),
        resolved_labels=randint(2, (batch, atoms)),
    )
    yield "backward"
    loss.backward()
    yield "generation"
    model(**inputs, num_sample_steps=2)


RUNS = {
    run.__name__: run
    for run in (nerfstudio, transformer_lens, sae_lens, transfusion_pytorch, alphafold3_pytorch)
}
