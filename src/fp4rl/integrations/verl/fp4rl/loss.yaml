# @package _global_
# Our losses in verl's own engine, beside any rollout.
fp4rl:
  # Where each rank writes its log-probs for `fp4rl diagnose`. null writes none.
  rollouts_dir: ${trainer.default_local_dir}

algorithm:
  adv_estimator: grpo

actor_rollout_ref:
  actor:
    _target_: fp4rl.integrations.verl.roles.actor_config
    _recursive_: false
    policy_loss:
      loss_mode: triage
    # verl shows a role only its own settings, but these must be checked too.
    job:
      fp4rl: ${fp4rl}
      algorithm: ${algorithm}
      trainer: ${trainer}
      distillation:
        enabled: ${distillation.enabled}
      actor_rollout_ref:
        model: ${actor_rollout_ref.model}
        rollout: ${actor_rollout_ref.rollout}
