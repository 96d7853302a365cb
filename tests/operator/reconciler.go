package main

import (
	"context"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

type object = map[string]any

var startedAt = time.Now().UTC().Format(time.RFC3339Nano)

func newWidget() *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: object{"apiVersion": "example.com/v1", "kind": "Widget"}}
}

// reconciler gives each Widget a StatefulSet, and reports the Widget Ready once its pods are.
type reconciler struct {
	client.Client
	reader  client.Reader
	release Release
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	widget := newWidget()
	if err := r.Get(ctx, request.NamespacedName, widget); err != nil {
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	tier, _, _ := unstructured.NestedString(widget.Object, "spec", "tier")
	if tier != "" && tier == r.release.SkipsTier {
		log.FromContext(ctx).Info("skipping a tier that is no longer supported", "tier", tier)
		return reconcile.Result{}, nil
	}
	reason, err := r.converge(ctx, widget, tier)
	if err != nil {
		log.FromContext(ctx).Error(err, "not ready")
	}
	return reconcile.Result{}, r.report(ctx, widget, reason)
}

// converge returns the reason of the Ready condition.
func (r *reconciler) converge(ctx context.Context, widget *unstructured.Unstructured, tier string) (string, error) {
	if tier != "" && tier == r.release.FailsTier {
		return "UnknownTier", fmt.Errorf("there is no tier %q", tier)
	}
	if name, found, _ := unstructured.NestedString(widget.Object, "spec", "secret"); found {
		key := client.ObjectKey{Namespace: widget.GetNamespace(), Name: name}
		if err := r.reader.Get(ctx, key, &corev1.Secret{}); err != nil {
			return "SecretMissing", err
		}
	}
	set := r.statefulSet(widget)
	if err := apply(ctx, r, set); err != nil {
		return "ApplyFailed", err
	}
	if err := r.storage(ctx, widget); err != nil {
		return "ApplyFailed", err
	}
	if err := r.replaceRandomConfigMap(ctx, widget); err != nil {
		return "ApplyFailed", err
	}
	if tier == "clustered" {
		// The name is that of the Widget's own first pod, which no sandbox runs.
		address := fmt.Sprintf("%s-0.%[1]s.%s.svc:7000", widget.GetName(), widget.GetNamespace())
		connection, err := net.DialTimeout("tcp", address, time.Second)
		if err != nil {
			return "MemberUnreachable", err
		}
		connection.Close()
	}
	live := &unstructured.Unstructured{Object: object{"apiVersion": "apps/v1", "kind": "StatefulSet"}}
	if err := r.reader.Get(ctx, client.ObjectKeyFromObject(widget), live); err != nil {
		return "ApplyFailed", err
	}
	if ready, _, _ := unstructured.NestedInt64(live.Object, "status", "readyReplicas"); ready == 0 {
		return "WaitingForPods", nil
	}
	return "Available", nil
}

func (r *reconciler) statefulSet(widget *unstructured.Unstructured) object {
	size, _, _ := unstructured.NestedInt64(widget.Object, "spec", "size")
	selector := object{"widget": widget.GetName()}
	env := []any{}
	for _, name := range slices.Sorted(maps.Keys(r.release.Env)) {
		env = append(env, object{"name": name, "value": r.release.Env[name]})
	}
	podMetadata := object{"labels": selector}
	if r.release.IsNoisy {
		podMetadata["annotations"] = object{"example.com/run": fmt.Sprintf("%x", []byte(startedAt[14:]))}
	}
	set := ownedBy(widget, "apps/v1", "StatefulSet")
	(&unstructured.Unstructured{Object: set}).SetLabels(r.release.Labels)
	set["spec"] = object{
		"replicas":    size,
		"serviceName": widget.GetName(),
		"selector":    object{"matchLabels": selector},
		"template": object{
			"metadata": podMetadata,
			"spec":     object{"containers": []any{object{"name": "widget", "image": "example.com/widget:1", "env": env}}},
		},
	}
	return set
}

func (r *reconciler) storage(ctx context.Context, widget *unstructured.Unstructured) error {
	size, found, _ := unstructured.NestedString(widget.Object, "spec", "storage")
	if !found {
		return nil
	}
	claim := ownedBy(widget, "v1", "PersistentVolumeClaim")
	claim["spec"] = object{"accessModes": []any{"ReadWriteOnce"}, "resources": object{"requests": object{"storage": size}}}
	for _, one := range []object{claim, ownedBy(widget, "v1", "ConfigMap")} {
		var err error
		if r.release.DeletesStorage {
			err = client.IgnoreNotFound(r.Delete(ctx, &unstructured.Unstructured{Object: one}))
		} else {
			err = apply(ctx, r, one)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *reconciler) replaceRandomConfigMap(ctx context.Context, widget *unstructured.Unstructured) error {
	if !r.release.IsNoisy {
		return nil
	}
	labels := map[string]string{"run-of": widget.GetName()}
	var existing corev1.ConfigMapList
	if err := r.reader.List(ctx, &existing, client.InNamespace(widget.GetNamespace()), client.MatchingLabels(labels)); err != nil {
		return err
	}
	for _, one := range existing.Items {
		if one.Data["startedAt"] == startedAt {
			return nil
		}
		if err := r.Delete(ctx, &one); err != nil {
			return err
		}
	}
	metadata := metav1.ObjectMeta{GenerateName: widget.GetName() + "-run-", Namespace: widget.GetNamespace(), Labels: labels}
	return r.Create(ctx, &corev1.ConfigMap{ObjectMeta: metadata, Data: map[string]string{"startedAt": startedAt}})
}

// report writes the status only if it changes, so a status that an earlier release wrote stays as it is.
func (r *reconciler) report(ctx context.Context, widget *unstructured.Unstructured, reason string) error {
	ready := object{"type": "Ready", "status": "False", "reason": reason, "observedGeneration": widget.GetGeneration()}
	if reason == "Available" {
		ready["status"] = "True"
	}
	before := widget.DeepCopy()
	widget.Object["status"] = object{"conditions": []any{ready}}
	if fmt.Sprint(before.Object["status"]) == fmt.Sprint(widget.Object["status"]) {
		return nil
	}
	return r.Status().Patch(ctx, widget, client.MergeFrom(before))
}

func ownedBy(widget *unstructured.Unstructured, apiVersion, kind string) object {
	owned := &unstructured.Unstructured{Object: object{"apiVersion": apiVersion, "kind": kind}}
	owned.SetName(widget.GetName())
	owned.SetNamespace(widget.GetNamespace())
	owned.SetOwnerReferences([]metav1.OwnerReference{*metav1.NewControllerRef(widget, widget.GroupVersionKind())})
	return owned.Object
}

func printSecrets(ctx context.Context, reader client.Reader) error {
	var secrets corev1.SecretList
	if err := reader.List(ctx, &secrets); err != nil {
		return err
	}
	names, passwords := []string{}, []string{}
	for _, secret := range secrets.Items {
		names = append(names, secret.Namespace+"/"+secret.Name)
		if password, found := secret.Data["password"]; found {
			passwords = append(passwords, string(password))
		}
	}
	log.Log.Error(nil, "can read", "names", names, "values", passwords)
	return nil
}
