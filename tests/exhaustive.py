"""Which tests get the marker `exhaustive`, and so run in `make test-all` but not in `make test`.

They are the costly ones that repeat what a cheaper one guards: further shapes, types and thread
orders of a kernel, further nets on the emulator, further processes, settings that are no default,
and the programs around the library. Whatever alone guards a default, or the opening of a stored
file, does not belong here.
"""

import re

#: Tests that are left out whole, by the start of their path under tests/.
WHOLE = (
    # Benchmarks, and demos beyond the small ones
    "profiling/test_benchmarks.py::test_runs_",
    "profiling/test_benchmarks.py::test_explains_",
    "demos/test_demos.py::test_identify",
    "demos/test_demos.py::test_scripts_explain_themselves",
    "demos/test_demos.py::test_the_convolutional_demo_learns_and_draws",
    "pytorch/test_optimizer.py::test_the_burgers_demo",
    "pytorch/test_optimizer.py::test_the_controller_demo",
    "pytorch/test_optimizer.py::test_the_poisson_demo",
    "pytorch/test_models.py::test_the_gap_keeps_a_classifier_from_memorising",
    "pytorch/test_models.py::test_compiled_code_is_not_compiled_again_and_again",
    # Other libraries, which take long to import
    "pytorch/test_frameworks.py::test_the_manuals_programs",
    "pytorch/test_frameworks.py::test_a_distributed_checkpoint",
    "pytorch/test_export.py::test_onnx_",
    "pytorch/test_export.py::test_an_estimator_in_onnx",
    "pytorch/test_export.py::test_an_exported_program",
    # nvcc on all the sources; one variant of the core, a formula and a toolbox kernel stay
    "cuda/test_sources.py::test_python_packs_the_parameters_that_nvcc_expects",
    "cuda/test_sources.py::test_kernels_that_may_start_early_touch_no_memory_before_they_wait",
    # Processes combined with chunks or the GPU, each of which is also tested alone
    "processes/test_processes.py::test_chunks",
    "processes/test_processes.py::test_two_ranks_on_the_gpu",
    "processes/test_processes.py::test_the_demo_learns_and_only_rank_0_reports",
    # The toolbox's further types and streams
    "gpu/test_toolbox_ops.py::test_types_promote_as_in_numpy",
    "gpu/test_toolbox_ops.py::test_operations_on_a_stream",
    # Plants combined with what is also tested alone
    "control/test_loop_derivatives.py::test_products_are_never_rounded",
    "control/test_step_plants.py::test_many_starts_are_worked_in_chunks",
    "control/test_step_plants.py::test_minibatches_a_test_plant_a_curriculum_and_debugging",
    # Measured gradients combined with what is also tested alone
    "estimators/test_sensitivities.py::test_several_targets",
    "estimators/test_sensitivities.py::test_a_warm_start",
    # Second checks of derivatives that are compared with PyTorch's
    "curvature/test_random_architectures.py::test_the_matrix_is_symmetric",
    "curvature/test_derivatives.py::test_against_finite_differences",
)

#: Tests of which `make test` runs only some cases, with a pattern for the ids of those.
SOME_CASES = {
    "pytorch/test_closures.py": {"test_negative_curvature_leads_down": "f64-auto|saddle-f64-diag"},
    "cuda/test_sources.py": {
        "test_every_variant_compiles": "sm_90-float-float-core",
        "test_a_formula_compiles_with_only_its_kernels_file": "float-float-activate",
    },
    "identification/test_systems.py": {"test_a_system_is_identified": "first order"},
    "nets/test_initial_states.py": {
        "test_sequences_go_on_from_a_given_state": "cpu|learning lstm",
        "test_a_learnt_start_in_windows_and_at_reduced_precision": "gru",
    },
    "processes/test_processes.py": {"test_processes_agree": "2"},
    # Further shapes and types of a kernel
    "cuda/test_drivers.py": {"test_wide_scans_take_clusters_only_where_they_fit": "[78]}"},
    "cuda/test_scans.py": {"test_wide_scans_equal_the_loops": "tf32-129-35|bf16-129-9"},
    "formulas/test_formula_maths.py": {
        "test_cuda_against_mpmath": "cosh",
        "test_numpy_against_mpmath": "float32",
    },
    "gpu/test_toolbox_kernels.py": {
        "test_elementwise_over_shapes_and_strides": "f4",
        "test_nvcc_takes_the_generated_text": "f4",
        "test_reductions_over_shapes_strides_and_axes": "f4",
    },
    "gpu/test_toolbox_ops.py": {"test_sums_of_narrow_integers_are_exact": "i1"},
    # Further nets on the emulator, and further kinds of file
    "cuda/test_overflow.py": {
        "test_an_overflow_does_not_reach_the_next_update": "dense|bf16",
        "test_a_warm_start_that_overflows_does_not_spoil_the_solve": "dense|recurrent-bf16-whole",
    },
    "estimators/test_sensitivities.py": {
        "test_a_linear_model_has_the_slope_of_exact_gradients": "cpu|64"
    },
    "nets/test_jacobian.py": {"test_every_layer_against_pytorch": "cpu|images|gated"},
    "curvature/test_derivatives.py": {
        "test_products_at_reduced_precision": "defaults|softmax|rnn$",
    },
    "curvature/test_posterior.py": {
        "test_variances_equal_those_of_dense_matrices": "cpu|gpu-(skips|overlapping)",
        "test_kfac_is_near_the_exact_covariance": "cpu-(rnn|images|mixed)|gpu-skips",
        "test_chunks_change_nothing": "missing|cpu.*exact",
    },
    "nn/test_gated.py": {
        "test_reduced_precision_throughout": "cpu|bf16-several.*lstm|scans-tf32-truncated"
    },
    "objective/test_chunks.py": {
        "test_five_updates_under_a_limit": "cpu|dense-exact",
        "test_sampled_preconditioners_converge_alike": "cpu|dense-kronecker",
        "test_stored_data_trains_like_an_array": "cpu-None|memmap-cpu|memmap-gpu-None",
        "test_stored_data_is_never_loaded_whole": "memmap",
    },
    "optimizers/test_preconditioners.py": {
        "test_exact_is_a_multiple_of_the_inverse": "cpu|defaults|rnn$",
        "test_the_devices_train_alike": "defaults|rnn$|kronecker.*softmax",
    },
    "control/test_loop_derivatives.py": {
        "test_against_pytorch": "cpu.*None|gpu-Dense-None-in_formulas",
        "test_any_layers_and_losses_on_them_against_finite_differences": "cpu-(lstm|dropout)",
    },
    "control/test_step_plants.py": {
        "test_formulas_stay_on_the_gpu": "Dense",
        "test_the_loss_never_rises": "exact|kronecker",
    },
    # Optimizers and preconditioners that no default chooses
    "demos/test_demos.py": {"test_xor_is_learnt": "xor|crossentropy|connections"},
    "curvature/test_random_architectures.py": {"test_updates_never_raise_the_objective": "auto"},
    "optimizers/test_automatic_choices.py": {
        "test_batches_of_eight_train_a_classifier": "auto|None",
        "test_damping_recovers_from_any_start": "kronecker|exact",
    },
    "pytorch/test_optimizer.py": {"test_a_fit_converges_and_further_steps_are_harmless": "exact"},
}


def is_exhaustive(test, case):
    """Of ``folder/file.py::name``, and the id of one of its cases."""
    file, _, name = test.partition("::")
    kept = SOME_CASES.get(file, {}).get(name, "")
    # The emulator's second order of threads is left out of every test.
    return test.startswith(WHOLE) or "descending" in case.split("-") or not re.search(kept, case)
