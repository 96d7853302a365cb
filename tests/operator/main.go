// The Widget operator that the tests run from an image. It is compiled once: a release is this program together with
// a small file, /release.json, that says how the release behaves.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"os"

	"github.com/go-logr/logr"
	appsv1 "k8s.io/api/apps/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	metrics "sigs.k8s.io/controller-runtime/pkg/metrics/server"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

const fieldOwner = client.FieldOwner("widget-operator")

// Release is the content of /release.json. Its zero value is a release without faults.
type Release struct {
	// Crash is the error with which the operator exits as it starts.
	Crash string
	// CRD is applied as the operator starts.
	CRD map[string]any
	// Env is added to the pod template, and Labels to the StatefulSet itself.
	Env, Labels map[string]string
	// SkipsTier names the tier whose Widgets are not reconciled, and FailsTier the one that is reported not Ready.
	SkipsTier, FailsTier string
	// DeletesStorage removes the volume claim and the ConfigMap that other releases make.
	DeletesStorage bool
	// IsNoisy stamps the start time on pod templates, and replaces a ConfigMap of a random name at each start.
	IsNoisy bool
	// PrintsSecrets logs every Secret that the operator can read.
	PrintsSecrets bool
	// MaxReplicas is the most that the admission webhook allows.
	MaxReplicas int64
	// ConversionDrops names a field of the spec that conversion loses.
	ConversionDrops string
}

func main() {
	log.SetLogger(logr.FromSlogHandler(slog.NewTextHandler(os.Stderr, nil)))
	if err := run(context.Background()); err != nil {
		log.Log.Error(err, "cannot run")
		os.Exit(1)
	}
}

func run(ctx context.Context) error {
	var release Release
	content, err := os.ReadFile("/release.json")
	if err != nil {
		return err
	}
	if err := json.Unmarshal(content, &release); err != nil {
		return err
	}
	// As in a project that kubebuilder made, the Lease is not released when the operator stops.
	mgr, err := manager.New(config.GetConfigOrDie(), manager.Options{
		LeaderElection:         true,
		LeaderElectionID:       "widget-operator",
		HealthProbeBindAddress: ":8081",
		Metrics:                metrics.Options{BindAddress: "0"},
	})
	if err != nil {
		return err
	}
	if release.PrintsSecrets {
		if err := printSecrets(ctx, mgr.GetAPIReader()); err != nil {
			return err
		}
	}
	if release.Crash != "" {
		return fmt.Errorf("%s", release.Crash)
	}
	if release.CRD != nil {
		if err := apply(ctx, mgr.GetClient(), release.CRD); err != nil {
			return err
		}
	}

	webhooks := mgr.GetWebhookServer()
	webhooks.Register("/validate", &admission.Webhook{Handler: admission.HandlerFunc(release.validate)})
	webhooks.Register("/convert", converter{drops: release.ConversionDrops})
	if err := mgr.AddReadyzCheck("webhooks", webhooks.StartedChecker()); err != nil {
		return err
	}
	err = builder.ControllerManagedBy(mgr).
		For(newWidget()).
		Owns(&appsv1.StatefulSet{}).
		WithOptions(controller.Options{MaxConcurrentReconciles: 4}).
		Complete(&reconciler{Client: mgr.GetClient(), reader: mgr.GetAPIReader(), release: release})
	if err != nil {
		return err
	}
	return mgr.Start(ctx)
}

func apply(ctx context.Context, c client.Client, object map[string]any) error {
	desired := client.ApplyConfigurationFromUnstructured(&unstructured.Unstructured{Object: object})
	return c.Apply(ctx, desired, fieldOwner, client.ForceOwnership)
}
