"""The names of torch's operations, grouped by what they do. `name_of` gives each function its name."""


def named(text: str) -> frozenset[str]:
    """Return the names in `text`. A `#` stands for each of 1, 2 and 3, as in `conv#d`."""
    return frozenset(name.replace("#", digit) for name in text.split() for digit in "123")


QUERIES = named(
    "shape size dim ndim ndimension numel nelement dtype device layout len stride "
    "requires_grad grad grad_fn retain_grad register_hook data_ptr untyped_storage storage_offset "
    "element_size itemsize nbytes version base hash repr format get_device reduce_ex record_stream "
    "assert promote_types result_type"
)
"""These read or set only metadata, and are not followed."""

CONSTANTS = named("zeros ones full empty new_zeros new_ones new_full new_empty")
CONSTANTS_LIKE = named("zeros_like ones_like full_like empty_like zero")
RANGES = named("arange linspace logspace")
NOISE_LIKE = named("rand_like randn_like randint_like")
FACTORIES = CONSTANTS | CONSTANTS_LIKE | RANGES | NOISE_LIKE
"""No value of any tensor reaches their results."""
FIRST_ONLY = named("to type_as view_as reshape_as expand_as")
"""Only the values of the first tensor reach their results."""

CASTS = named(
    "to type type_as as_tensor asarray tensor float double half bfloat16 long int short char byte bool"
)
DUPLICATES = named("clone deepcopy contiguous cpu cuda xpu pin_memory detach data resolve_conj")
DROPOUTS = named("dropout dropout#d feature_dropout alpha_dropout feature_alpha_dropout native_dropout")
RESHAPES = named("view view_as reshape reshape_as flatten unflatten ravel")
TRANSPOSES = named("transpose swapaxes swapdims mT T t permute movedim moveaxis")
EXPANSIONS = named("expand expand_as broadcast_to broadcast_tensors")
SLICES = named("getitem select unbind narrow chunk split split_with_sizes tensor_split")
VIEWS = RESHAPES | TRANSPOSES | named("squeeze unsqueeze")
"""These give the same elements in another layout."""
MOVES = VIEWS | SLICES | CASTS | DUPLICATES
"""These compute nothing."""
LOOKUPS = named("gather index_select take_along_dim masked_select")
JOINS = named("cat concat concatenate stack")

SUMS = named("add sub subtract")
SCALINGS = named("mul multiply rmul div divide true_divide floor_divide floordiv")
ARITHMETIC = (
    SUMS | SCALINGS | named("rsub rdiv pow rpow remainder fmod lerp addcmul addcdiv xlogy atan2 hypot")
)
COMPARISONS = named(
    "eq ne lt le gt ge greater less greater_equal less_equal not_equal isclose isnan isinf isfinite "
    "and or xor iand ior ixor invert logical_and logical_or logical_xor logical_not bitwise_and bitwise_or "
    "bitwise_not"
)
CHOICES = named("where masked_fill maximum minimum")
CLAMPS = named("clamp clip clamp_min clamp_max nan_to_num")
SOFTMAXES = named("softmax log_softmax")
SIGMOIDS = named("sigmoid expit log_sigmoid")
LOGARITHMS = named("log log2 log10 log1p log_softmax log_sigmoid logsumexp logaddexp")
ACTIVATIONS = named(
    "relu relu6 leaky_relu prelu rrelu elu selu celu gelu silu mish tanh hardtanh hardswish hardsigmoid "
    "softplus softsign threshold hardshrink softshrink tanhshrink"
)
FUNCTIONS = ACTIVATIONS | named(
    "neg negative abs absolute sign sqrt rsqrt square reciprocal exp exp2 expm1 log log2 log10 log1p logit "
    "sin cos tan asin acos atan sinh cosh atanh erf floor ceil round trunc logaddexp"
)
POINTWISE = CASTS | DUPLICATES | DROPOUTS | ARITHMETIC | COMPARISONS | CHOICES | CLAMPS | SIGMOIDS | FUNCTIONS
"""Each element of the result depends on the same element of each operand."""

AVERAGES = named("mean nanmean sum nansum norm linalg_norm linalg_vector_norm")
EXTREMES = named("max min amax amin")

FEATURE_NORMS = named("layer_norm rms_norm")
CHANNEL_NORMS = named("batch_norm instance_norm group_norm")
POOLS = named(
    "max_pool#d avg_pool#d adaptive_avg_pool#d adaptive_max_pool#d lp_pool#d max_pool#d_with_indices "
    "interpolate"
)
CONVOLUTIONS = named("conv#d conv_transpose#d")
PRODUCTS = named("matmul mm bmm mv addmm baddbmm einsum")
RECURRENT = named("lstm gru rnn_tanh rnn_relu")
CELLS = named("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
ATTENTION = named("scaled_dot_product_attention multi_head_attention_forward")
LAYERS = CONVOLUTIONS | PRODUCTS | RECURRENT | CELLS | ATTENTION | named("linear embedding")
"""These make new features out of their input."""

CLASS_LOSSES = named("cross_entropy nll_loss")
PAIR_LOSSES = named(
    "mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits "
    "poisson_nll_loss gaussian_nll_loss soft_margin_loss"
)
"""These compare each element of their input with the same element of their target."""
LOSSES = (
    CLASS_LOSSES
    | PAIR_LOSSES
    | named(
        "ctc_loss cosine_embedding_loss margin_ranking_loss triplet_margin_loss "
        "multi_margin_loss multilabel_soft_margin_loss hinge_embedding_loss"
    )
)
