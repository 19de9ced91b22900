# @package _global_
# Our decoder as verl's engine and our sampler as its rollout. They read the same weights, so the gap is 0.
defaults:
  - loss

fp4rl:
  recipe: nvfp4
  kv_cache: null
  exact: true
  weights: auto
  backend: auto
  lora_experts: shared
  micro_batch_tokens: null
  recompute: auto
  cache_tokens: null
  speculate: auto

actor_rollout_ref:
  model:
    external_lib: fp4rl.integrations.verl
  actor:
    # verl wants this or a micro-batch size. Our learner plans its own micro-batches.
    use_dynamic_bsz: true
    job:
      actor_rollout_ref:
        ref:
          fsdp_config:
            param_offload: ${actor_rollout_ref.ref.fsdp_config.param_offload}
  ref:
    _target_: fp4rl.integrations.verl.roles.reference_config
    _recursive_: false
    actor: ${actor_rollout_ref.actor}
  rollout:
    name: fp4rl
    tensor_model_parallel_size: 1
