package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"

	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"
)

// validate gets each Widget as v1, whichever version was written.
func (release Release) validate(_ context.Context, request admission.Request) admission.Response {
	var widget struct{ Spec struct{ Size int64 } }
	if err := json.Unmarshal(request.Object.Raw, &widget); err != nil {
		return admission.Errored(http.StatusBadRequest, err)
	}
	if release.MaxReplicas > 0 && widget.Spec.Size > release.MaxReplicas {
		return admission.Denied(fmt.Sprintf("a Widget may have at most %d replicas", release.MaxReplicas))
	}
	return admission.Allowed("")
}

// converter serves the conversion webhook. What v1 calls spec.size is spec.replicas in v2.
type converter struct {
	drops string
}

func (c converter) ServeHTTP(writer http.ResponseWriter, request *http.Request) {
	var review struct {
		Request struct {
			UID, DesiredAPIVersion string
			Objects                []object
		}
	}
	if err := json.NewDecoder(request.Body).Decode(&review); err != nil {
		http.Error(writer, err.Error(), http.StatusBadRequest)
		return
	}
	for _, widget := range review.Request.Objects {
		c.convert(widget, review.Request.DesiredAPIVersion)
	}
	writer.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(writer).Encode(object{
		"apiVersion": "apiextensions.k8s.io/v1",
		"kind":       "ConversionReview",
		"response": object{
			"uid":              review.Request.UID,
			"result":           object{"status": "Success"},
			"convertedObjects": review.Request.Objects,
		},
	})
}

func (c converter) convert(widget object, apiVersion string) {
	widget["apiVersion"] = apiVersion
	spec, _ := widget["spec"].(object)
	from, to := "size", "replicas"
	if apiVersion == "example.com/v1" {
		from, to = to, from
	}
	if value, found := spec[from]; found {
		spec[to] = value
		delete(spec, from)
	}
	delete(spec, c.drops)
}
